//! The HTTP server behind each of the agent's HTTP ports. `serve` bounds the connections and their
//! time, and `check_not_from_web` lets a handler refuse requests from web pages.

use std::io::Write;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Request, Uri, header};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutWriter;

use super::local_users::Ends;

/// The time allowed for a request's headers, from when the connection opens or falls idle.
const HEADER_LIMIT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 32 << 10;
/// A client that takes no byte of its response for this long is cut off.
const WRITE_LIMIT: Duration = Duration::from_secs(20);
/// How long the rest of a refused request is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);
/// The pause after a failed `accept`, which usually means that no file descriptor is left.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Serves until it is dropped. Each connection holds one of `slots`, which several ports may share.
pub async fn serve(listener: TcpListener, routes: Router, slots: Arc<Semaphore>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else {
            refuse_connection(stream);
            continue;
        };
        let routes = routes.clone();
        tokio::spawn(async move {
            serve_connection(stream, routes).await;
            drop(slot);
        });
    }
}

/// Serves one connection. Each request carries the connection's [`Ends`] as an extension.
async fn serve_connection(stream: TcpStream, routes: Router) {
    let Ok(ends) = Ends::of(&stream) else {
        return;
    };
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(ends);
        routes.call(request)
    });
    stream.set_nodelay(true).ok();
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(WRITE_LIMIT));
    let mut stream = pin!(stream);
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_LIMIT)
        .max_header_size(MAX_HEADER_BYTES)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(&mut stream), service)
        .await;
    // Closing with input unread resets the connection, and a client that is still sending would
    // see that instead of its refusal.
    if served.is_ok() || served.is_err_and(|error| error.is_parse()) {
        stream.shutdown().await.ok();
        let discard = async { tokio::io::copy(&mut stream, &mut tokio::io::sink()).await };
        tokio::time::timeout(LINGER, discard).await.ok();
    }
}

/// Answers 503 and closes. It does not block: a new socket has room for these few bytes.
fn refuse_connection(stream: TcpStream) {
    let body = r#"{"error":{"message":"too many connections","type":"server_error"}}"#;
    let response = format!(
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    if let Ok(mut stream) = stream.into_std() {
        stream.write_all(response.as_bytes()).ok();
    }
}

/// Refuses requests from web pages, on a port whose only protection is that it is on loopback.
///
/// A browser on this machine can reach the port for any page. Such a request has the page's
/// `Origin` or, after DNS rebinding, the page's `Host`.
pub fn check_not_from_web(headers: &HeaderMap) -> Result<(), &'static str> {
    let mut hosts = headers.get_all(header::HOST).iter();
    if !hosts.all(|host| Authority::try_from(host.as_bytes()).is_ok_and(|a| is_local(a.host()))) {
        return Err("the Host header must name localhost or a loopback address");
    }
    let is_local_page = |page: Uri| page.scheme().is_some() && page.host().is_some_and(is_local);
    let mut origins = headers.get_all(header::ORIGIN).iter();
    if !origins.all(|origin| Uri::try_from(origin.as_bytes()).is_ok_and(is_local_page)) {
        return Err("the Origin header must name localhost or a loopback address");
    }
    Ok(())
}

fn is_local(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|ip| ip.is_loopback())
}
