//! What a guest and the host say to each other.
//!
//! A guest opens two connections. Each begins with a [`Greeting`], which the host acknowledges, and then carries HTTP/2.
//! On the first, the host asks the guest to fetch from the guest's store. On the second, the guest asks for stripes.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use http::HeaderName;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2 as client;
use hyper::server::conn::http2 as server;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::s3::{Body, Error, Request, Response};

/// The guest's store, percent-encoded.
pub const STORE: HeaderName = HeaderName::from_static("x-nearside-store");
/// Stands for a client that has an identity of its own at the store. The host only hands it back.
pub const CALLER: HeaderName = HeaderName::from_static("x-nearside-caller");

/// A GET of `/` with this parameter asks for the disk tier's contents, as JSON.
pub const CONTENTS: &str = "x-nearside-contents";
/// With this one, it clears the prefix that is the parameter's value.
pub const CLEAR: &str = "x-nearside-clear";

/// Runs of releases that differ here do not understand each other, and so do not share.
const PROTOCOL: u64 = u64::from_be_bytes(*b"nearsid1");
/// A process that was stopped, as by Ctrl-Z, keeps its sockets open. Only a ping that goes unanswered shows it.
const PING_INTERVAL: Duration = Duration::from_millis(500);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// What one body may send ahead of its reader. The connection's window is the largest there is, so that bodies which
/// nobody reads hold up no other.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = i32::MAX.unsigned_abs();
const MOST_STREAMS: u16 = 1024;

pub struct Greeting {
    /// A random number, which tells the host that two connections belong together.
    pub run: u64,
}

impl Greeting {
    /// Returns once the host is ready for this connection.
    pub async fn send(&self, stream: &mut UnixStream) -> io::Result<()> {
        for number in [PROTOCOL, self.run] {
            stream.write_u64(number).await?;
        }
        stream.read_u8().await.map(drop)
    }

    pub async fn receive(stream: &mut UnixStream) -> io::Result<Self> {
        if stream.read_u64().await? != PROTOCOL {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let run = stream.read_u64().await?;
        Ok(Self { run })
    }

    pub async fn acknowledge(stream: &mut UnixStream) -> io::Result<()> {
        stream.write_u8(0).await
    }
}

#[derive(Clone)]
pub struct Sender(client::SendRequest<Body>);

impl Sender {
    /// The future drives the connection, and ends with it.
    pub async fn over(stream: UnixStream) -> io::Result<(Self, impl Future<Output = ()>)> {
        let (sender, connection) = client::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(STREAM_WINDOW / 2)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        Ok((Self(sender), async move { _ = connection.await }))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// For a GET or a HEAD.
    pub async fn send(mut self, request: Request) -> Result<Response, Error> {
        let broken = |error: hyper::Error| Error::unavailable(format!("The other run has ended or hangs: {error}."));
        let target = format!("http://run{}?{}", request.name.to_path(), request.query);
        let mut outgoing = http::Request::new(Body::Empty);
        *outgoing.uri_mut() = target.parse().map_err(|_| Error::internal("The name makes no URL."))?;
        *outgoing.method_mut() = request.method;
        *outgoing.headers_mut() = request.headers;
        let response = self.0.send_request(outgoing).await.map_err(broken)?;
        Ok(response.map(|body| Body::new(body.map_err(broken))))
    }
}

/// Answers the requests on `stream` until it ends.
pub async fn serve<F>(stream: UnixStream, answer: impl Fn(Request) -> F)
where
    F: Future<Output = Result<Response, Error>> + Send + 'static,
{
    let service = service_fn(|request: http::Request<Incoming>| {
        let answering = Request::parse(request.into_parts().0, None).map(&answer);
        async move {
            let answer = async { answering?.await }.await;
            Ok::<_, Infallible>(answer.unwrap_or_else(Error::into_response))
        }
    });
    // However the connection ends, the other side notices and recovers.
    _ = server::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(u32::from(MOST_STREAMS))
        .max_pending_accept_reset_streams(usize::from(MOST_STREAMS))
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
