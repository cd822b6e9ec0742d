//! A TCP forwarder that can forget its connections, as a NAT router does after a timeout.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rig::bind;

pub struct Router {
    pub url: String,
    generation: Arc<AtomicUsize>,
}

impl Router {
    pub async fn before(upstream_url: &str) -> Self {
        let (listener, url) = bind().await;
        let router = Self { url, generation: Arc::default() };
        let upstream = upstream_url.trim_start_matches("http://").to_owned();
        let generation = router.generation.clone();
        tokio::spawn(async move {
            while let Ok((inside, _)) = listener.accept().await {
                let outside = TcpStream::connect(&upstream).await.unwrap();
                tokio::spawn(forward(inside, outside, generation.clone()));
            }
        });
        router
    }

    /// Each open connection still looks alive, but is closed when it is next used.
    pub fn forget_connections(&self) {
        self.generation.fetch_add(1, Relaxed);
    }
}

async fn forward(mut inside: TcpStream, mut outside: TcpStream, generation: Arc<AtomicUsize>) {
    let opened_in = generation.load(Relaxed);
    let _ = (inside.set_nodelay(true), outside.set_nodelay(true));
    let ((mut requests, mut to_caller), (mut responses, mut to_upstream)) =
        (inside.split(), outside.split());
    let outbound = async {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = requests.read(&mut buffer).await
            && generation.load(Relaxed) == opened_in
            && to_upstream.write_all(&buffer[..length]).await.is_ok()
        {}
    };
    tokio::select! {
        () = outbound => {}
        _ = tokio::io::copy(&mut responses, &mut to_caller) => {}
    }
}
