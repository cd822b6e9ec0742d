//! The `http` profile: bodies that flow through, and the permit that each one holds.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::rustls;

use crate::rig::{Daemon, TUESDAY, World, bind};
use crate::web_rig::*;

const ONE_PERMIT: &str = "upstream.max_concurrent = 1\n";
const EVENTS: &str = "content-type: text/event-stream\ntransfer-encoding: chunked";
const LAST_CHUNK: &str = "0\r\n\r\n";
/// Several times what the sockets between the two ends can hold.
const HUGE: usize = 256 << 20;

/// A caller that has had the first event of a stream, and the origin's end of it.
async fn open_stream(web: &Web) -> (BufReader<TcpStream>, Exchange) {
    web.by_hand();
    let (mut caller, mut origin) = (web.open("/events", "").await, web.next().await);
    origin.send([head(200, EVENTS), chunk("data: 1\n\n").into()].concat()).await;
    read_past(&mut caller, "data: 1\n\n").await;
    (caller, origin)
}

async fn assert_permit_is_back(web: &Web) {
    web.always(200, "");
    assert_eq!(web.get("/after").await.status, 200);
    assert_eq!(web.daemon.metric("permits_in_use").await, 0.0);
}

/// Writes until the far end takes no more, and returns how much it took. Byte `n` is `n % 251`.
async fn write_until_blocked(socket: &mut (impl AsyncWrite + Unpin)) -> usize {
    let (pattern, mut sent) = (Vec::from_iter(0..251_u8).repeat(1024), 0);
    while sent < HUGE {
        let writing = socket.write(&pattern[sent % 251..]);
        let Ok(written) = tokio::time::timeout(Duration::from_millis(300), writing).await else {
            break;
        };
        sent += written.unwrap();
    }
    sent
}

async fn assert_pattern(socket: &mut (impl AsyncRead + Unpin), length: usize) {
    let mut received = vec![0; length];
    surely("the bytes arrive", socket.read_exact(&mut received)).await.unwrap();
    let pattern = Vec::from_iter(0..251_u8);
    assert!(received.chunks(251).all(|part| pattern.starts_with(part)));
}

#[tokio::test]
async fn each_part_arrives_before_the_next_is_sent_and_none_is_stored() {
    let web = Web::start(WITH_TOKEN).await;
    for headers in [
        "content-type: Text/Event-Stream; charset=utf-8\ncache-control: max-age=60",
        "content-type: application/x-ndjson",
    ] {
        for line in ["GET /a", "GET /a", "POST /a"] {
            let text = format!("{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
            let mut caller = BufReader::new(web.daemon.open(&text).await);
            let mut origin = web.next().await;
            origin.send(head(200, &format!("{headers}\ntransfer-encoding: chunked"))).await;
            read_past(&mut caller, "\r\n\r\n").await;
            for part in ["data: 1\n\n", "data: lent\n\n"] {
                origin.send(chunk(part)).await;
                read_past(&mut caller, part).await;
            }
            origin.send(LAST_CHUNK).await;
            assert!(rest(caller).await.ends_with(LAST_CHUNK));
        }
    }
}

#[tokio::test]
async fn a_stream_holds_its_permit_until_it_ends() {
    let web = Web::start(ONE_PERMIT).await;
    let (caller, mut origin) = open_stream(&web).await;
    web.always(200, "");
    let queued = web.spawn("/b", "");
    web.daemon.until_metric("queue_length", 1).await;
    assert_eq!((web.calls(), web.daemon.metric("permits_in_use").await), (1, 1.0));
    origin.send(LAST_CHUNK).await;
    assert_eq!(queued.await.unwrap().status, 200);
    assert!(rest(caller).await.ends_with(LAST_CHUNK));
}

#[tokio::test]
async fn the_permit_comes_back_when_either_end_hangs_up() {
    for lending in ["", WITH_TOKEN] {
        let web = Web::start(&format!("{ONE_PERMIT}{lending}")).await;
        let (caller, mut origin) = open_stream(&web).await;
        drop(caller);
        origin.until_closed().await;
        assert_permit_is_back(&web).await;

        let (caller, origin) = open_stream(&web).await;
        drop(origin);
        assert!(!rest(caller).await.contains(LAST_CHUNK), "a cut stream must not look whole");
        assert_permit_is_back(&web).await;

        web.by_hand();
        let (caller, mut origin) = (web.open("/late", "").await, web.next().await);
        drop(caller);
        origin.send(head(200, EVENTS)).await;
        origin.until_closed().await;
        assert_permit_is_back(&web).await;
        assert_eq!(web.calls(), 6);
    }
}

#[tokio::test]
async fn the_permit_comes_back_when_the_origin_goes_silent() {
    let web = Web::start(&format!("{ONE_PERMIT}upstream.idle_timeout = '300ms'")).await;
    let (caller, _origin) = open_stream(&web).await;
    assert!(!rest(caller).await.contains(LAST_CHUNK));
    assert_permit_is_back(&web).await;
}

#[tokio::test]
async fn the_permit_comes_back_when_the_caller_stops_reading() {
    let web = Web::start(&format!("{ONE_PERMIT}server.send_timeout = '300ms'")).await;
    let (_caller, mut origin) = (web.open("/a", "").await, web.next().await);
    origin.send(head(200, "")).await;
    let flood = async { while origin.socket.write_all(&[0; 65_536]).await.is_ok() {} };
    surely("the daemon hangs up", flood).await;
    assert_permit_is_back(&web).await;
}

#[tokio::test]
async fn the_permit_comes_back_when_an_upload_is_cut_or_stalls() {
    let web = Web::start(&format!("{ONE_PERMIT}upstream.idle_timeout = '300ms'")).await;
    let text = "PUT /a HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n";
    for stalls in [false, true] {
        web.by_hand();
        let (caller, origin) = (web.daemon.open(text).await, web.next().await);
        if stalls {
            assert!(rest(BufReader::new(caller)).await.starts_with("HTTP/1.1 400"));
        } else {
            drop(caller);
        }
        assert!(!rest(origin.socket).await.contains(LAST_CHUNK));
        assert_permit_is_back(&web).await;
    }
    assert_eq!(web.calls(), 4);
}

#[tokio::test]
async fn a_caller_that_joined_a_stream_gets_one_of_its_own() {
    let web = Web::start(ONE_PERMIT).await;
    let (first, mut origin) = (web.open("/a", "").await, web.next().await);
    let second = web.open("/a", "").await;
    drop(first);
    web.always(200, "");
    origin.send(head(200, EVENTS)).await;
    assert!(rest(second).await.ends_with("\r\n\r\n2"));
    assert_permit_is_back(&web).await;
}

#[tokio::test]
async fn a_download_goes_no_faster_than_its_reader() {
    let web = Web::start(WITH_TOKEN).await;
    let (mut caller, mut origin) = (web.open("/a", "").await, web.next().await);
    origin.send(head(200, &format!("{FRESH}\ncontent-length: {HUGE}"))).await;
    let sent = write_until_blocked(&mut origin.socket).await;
    assert!(sent < HUGE / 2, "{sent}");
    read_past(&mut caller, "\r\n\r\n").await;
    // The last byte may look like the start of the token.
    assert_pattern(&mut caller, sent - 1).await;
}

#[tokio::test]
async fn an_upload_goes_no_faster_than_the_origin_reads() {
    let web = Web::start("").await;
    let text = format!("POST /a HTTP/1.1\r\nHost: localhost\r\nContent-Length: {HUGE}\r\n\r\n");
    let mut caller = web.daemon.open(&text).await;
    let sent = write_until_blocked(&mut caller).await;
    assert!(sent < HUGE / 2, "{sent}");
    let mut origin = web.next().await;
    assert_eq!(origin.seen.header("content-length"), HUGE.to_string());
    assert_pattern(&mut origin.socket, sent).await;
}

#[tokio::test]
async fn both_directions_flow_at_once_with_any_method() {
    let web = Web::start("").await;
    for method in ["POST", "GET"] {
        let text = format!(
            "{method} /a HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        );
        let mut caller = BufReader::new(web.daemon.open(&(text + &chunk("hello"))).await);
        let mut origin = web.next().await;
        origin.send(head(200, EVENTS)).await;
        for word in ["one", "two"] {
            caller.write_all(chunk(word).as_bytes()).await.unwrap();
            read_past(&mut origin.socket, word).await;
            origin.send(chunk(word)).await;
            read_past(&mut caller, word).await;
        }
    }
}

#[tokio::test]
async fn a_body_over_max_response_or_in_an_unknown_transfer_coding_passes_but_is_not_stored() {
    let web = Web::start("upstream.max_response = '100KiB'").await;
    let (fits, over) = ("x".repeat(100 << 10), "x".repeat(300 << 10));
    for (target, framing, body, is_kept) in [
        ("/fits", "", &fits, true),
        ("/unsized", "", &over, false),
        ("/sized", "content-length: 307200", &over, false),
        ("/coded", "transfer-encoding: unheard-of", &fits, false),
    ] {
        let response = [head(200, &format!("{FRESH}\n{framing}")), body.clone().into()].concat();
        web.script(move |_| response.clone());
        assert!(web.get(target).await.text() == body, "{target}");
        assert_eq!(web.get(target).await.is_hit(), is_kept, "{target}");
    }
}

/// An HTTP/2 origin that answers `/N` with N bytes. Returns its URL and its certificate.
#[expect(deprecated, reason = "ring is what the daemon uses")]
async fn http2_origin() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider);
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut tls = tls.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
    tls.alpn_protocols = vec![b"h2".into()];
    let (acceptor, (listener, url)) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(tls)), bind().await);
    tokio::spawn(async move {
        let bytes = hyper::service::service_fn(async |request: http::Request<_>| {
            let body = vec![0; request.uri().path()[1..].parse().unwrap()];
            Ok::<_, Infallible>(http::Response::new(Full::new(Bytes::from(body))))
        });
        while let Ok((socket, _)) = listener.accept().await {
            let socket = TokioIo::new(acceptor.accept(socket).await.unwrap());
            let http2 = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            tokio::spawn(http2.serve_connection(socket, bytes));
        }
    });
    (url.replace("http:", "https:"), made.cert.pem())
}

#[tokio::test]
async fn over_http2_callers_that_do_not_read_hold_up_nobody_else() {
    const LARGE: usize = 64 << 20;
    let (world, (url, certificate)) = (World::at(TUESDAY).await, http2_origin().await);
    let settings =
        "upstream.profile = 'http'\nupstream.ca_file = 'ca.pem'\nserver.send_timeout = '1h'";
    let mut command = world.command(&world.dir(), settings);
    std::fs::write(world.dir().join("ca.pem"), certificate).unwrap();
    command.env("RATIOND_UPSTREAM__URL", url);
    let daemon = Daemon::launch(command).await;
    let mut stuck = Vec::new();
    for number in 0..8 {
        let mut caller = BufReader::new(daemon.open_get(&format!("/{LARGE}?{number}")).await);
        assert!(read_past(&mut caller, "\r\n\r\n").await.starts_with("HTTP/1.1 200"));
        stuck.push(caller);
    }
    let other = surely("the other call ends", daemon.get(&format!("/{LARGE}"))).await;
    assert_eq!(other.body.len(), LARGE);
}
