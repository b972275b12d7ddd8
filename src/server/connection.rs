//! One connection, from its handshake to its close.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, ReadBuf};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::activity::{Activity, MAX_BUFFER, Running};
use super::endpoint::Endpoint;
use super::socket::{Socket, Stream};
use crate::s3::{Body, Error};

const MAX_HEAD: usize = 64 << 10;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a refused client may pause before we stop listening to it. The watchdog bounds the total.
const LINGER: Duration = Duration::from_secs(2);

pub(super) async fn serve_tls(
    stream: impl Stream,
    tls: Arc<rustls::ServerConfig>,
    endpoint: Arc<Endpoint>,
    activity: Arc<Activity>,
) {
    match timeout(HANDSHAKE, TlsAcceptor::from(tls).accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(stream) => serve(stream, endpoint, activity).await,
        Err(error) => tracing::debug!(peer = %activity.peer, %error, "TLS handshake failed"),
    }
}

pub(super) async fn serve(mut stream: impl Stream, endpoint: Arc<Endpoint>, activity: Arc<Activity>) {
    activity.register_task().await;
    let result = speak_http(&mut stream, &endpoint, &activity).await;
    if let Err(error) = &result {
        tracing::debug!(peer = %activity.peer, %error, "connection broke");
    }
    if result.map_or_else(|error| error.is_parse(), |()| activity.has_unread_body()) {
        linger(stream).await;
    }
}

async fn speak_http(stream: &mut impl Stream, endpoint: &Endpoint, activity: &Arc<Activity>) -> hyper::Result<()> {
    let service = service_fn(|request| async move {
        let running = activity.begin_request();
        let response = endpoint.answer(request, activity).await;
        Ok::<_, Infallible>(response.map(|body| Reply { body, _running: running }))
    });
    let mut connection = pin!(
        http1::Builder::new()
            .header_read_timeout(None)
            .max_header_size(MAX_HEAD)
            .max_buf_size(MAX_BUFFER)
            .serve_connection(TokioIo::new(Socket::new(stream, activity)), service)
    );
    let mut is_closing = false;
    std::future::poll_fn(|cx| {
        // Polled first, so that a request that has already arrived is answered.
        let state = connection.as_mut().poll(cx);
        if state.is_ready() || is_closing || !activity.is_draining() {
            return state;
        }
        is_closing = true;
        connection.as_mut().graceful_shutdown();
        connection.as_mut().poll(cx)
    })
    .await
}

/// Answers SlowDown without the buffers that it would take to parse the request.
pub(super) async fn refuse(mut stream: impl Stream, endpoint: Arc<Endpoint>) {
    if !discard_some(&mut stream).await {
        return;
    }
    let response = Error::slow_down().into_response();
    let status = response.status();
    endpoint.recorder.count_unread(status);
    let document = response.into_body().next_piece().await.ok().flatten().unwrap_or_default();
    let length = document.len();
    let head = format!(
        "HTTP/1.1 {status}\r\ncontent-type: application/xml\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n"
    );
    if stream.write_all(&[head.as_bytes(), &document].concat()).await.is_ok() {
        linger(stream).await;
    }
}

/// Closing with input unread would reset the connection, and the client might never see our answer.
async fn linger(mut stream: impl Stream) {
    let _ = stream.shutdown().await;
    while discard_some(&mut stream).await {}
}

/// False once the client has closed or gone quiet.
async fn discard_some(stream: &mut impl Stream) -> bool {
    // The buffer lives on the stack, so waiting costs no memory.
    let read = std::future::poll_fn(|cx| {
        let mut space = [std::mem::MaybeUninit::uninit(); 32 << 10];
        let mut buffer = ReadBuf::uninit(&mut space);
        let result = ready!(Pin::new(&mut *stream).poll_read(cx, &mut buffer));
        Poll::Ready(result.is_ok() && !buffer.filled().is_empty())
    });
    timeout(LINGER, read).await.unwrap_or(false)
}

/// A response's body, which keeps its request running until hyper has taken all of it.
struct Reply {
    body: Body,
    _running: Running,
}

impl http_body::Body for Reply {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
