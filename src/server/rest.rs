//! The HTTP library keeps about 20 kB of buffers for a connection, however long it is silent. So one
//! that is between requests is taken from the library, and handed back when it speaks again.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use hyper::server::conn::http1::Builder;
use hyper_util::rt::TokioIo;

use super::Connection;
use super::socket::Socket;

pub async fn serve(http: Arc<Builder>, mut socket: Socket, mut service: Connection) {
    let activity = service.activity.clone();

    while socket.readable().await.is_ok() {
        let mut connection = Box::new(http.serve_connection(TokioIo::new(socket), service));
        let is_resting = poll_fn(|context| match Pin::new(&mut *connection).poll(context) {
            Poll::Ready(_) => Poll::Ready(false),
            Poll::Pending if activity.should_rest(context) => Poll::Ready(true),
            Poll::Pending => Poll::Pending,
        });
        if !is_resting.await {
            return;
        }
        let parts = connection.into_parts();
        (socket, service) = (parts.io.into_inner(), parts.service);
    }
}
