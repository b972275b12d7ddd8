//! One connection, from its handshake to its close.
//!
//! It has hyper's buffers only while it is active. Before its first request, and after an idle second, it rests.

use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::pin::Pin;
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

/// hyper's buffers: one for writing, one that holds the running request's head, and one for the next.
pub(super) const ACTIVE_BYTES: u64 = 32 << 10;
/// rustls's state, and the record that it is reading.
const TLS_BYTES: u64 = 32 << 10;
/// What rustls may hold on top of that: a handshake message, or records to send.
const TLS_QUEUE_BYTES: u64 = 64 << 10;

/// Why hyper is done with a connection.
enum End {
    Closed,
    /// The client may still be sending.
    Refused,
    /// With what hyper had read of a next request, if anything.
    Idle(Bytes),
}

pub(super) async fn serve_tls(
    stream: impl Stream,
    tls: Arc<rustls::ServerConfig>,
    endpoint: Arc<Endpoint>,
    activity: Arc<Activity>,
) {
    let lease = |bytes| endpoint.proxy.lease(bytes);
    let (Some(_state), Some(queue)) = (lease(TLS_BYTES), lease(TLS_QUEUE_BYTES)) else {
        return;
    };
    let handshake = timeout(HANDSHAKE, TlsAcceptor::from(tls).accept(stream)).await;
    drop(queue);
    match handshake.unwrap_or_else(|late| Err(late.into())) {
        Ok(stream) => serve(stream, ACTIVE_BYTES + TLS_QUEUE_BYTES, endpoint, activity).await,
        Err(error) => tracing::debug!(peer = %activity.peer, %error, "TLS handshake failed"),
    }
}

pub(super) async fn serve(
    mut stream: impl Stream,
    active_bytes: u64,
    endpoint: Arc<Endpoint>,
    activity: Arc<Activity>,
) {
    activity.register_task().await;
    while let Some(mut input) = rest(&mut stream, &activity).await {
        let Some(buffers) = endpoint.proxy.lease(active_bytes) else {
            drop(input);
            return Box::pin(refuse(stream, &endpoint)).await;
        };
        // Boxed, so that a resting connection's task is small.
        let end = loop {
            match Box::pin(speak_http(
                Socket::new(&mut stream, input, &activity),
                &endpoint,
                &activity,
            ))
            .await
            {
                End::Idle(unparsed) if !unparsed.is_empty() => input = unparsed,
                end => break end,
            }
        };
        drop(buffers);
        activity.note_buffers_freed();
        match end {
            End::Idle(_) => {}
            End::Closed => return,
            End::Refused => return Box::pin(linger(stream)).await,
        }
    }
    let _ = stream.shutdown().await;
}

/// Waits for the first bytes of a request; `None` if the client closes or a drain begins.
async fn rest(stream: &mut impl Stream, activity: &Activity) -> Option<Bytes> {
    std::future::poll_fn(|cx| match poll_input::<1024, _>(stream, cx, Bytes::copy_from_slice) {
        Poll::Pending if activity.is_draining() => Poll::Ready(None),
        input => input,
    })
    .await
}

async fn speak_http(socket: Socket<'_, impl Stream>, endpoint: &Endpoint, activity: &Arc<Activity>) -> End {
    let service = service_fn(|request| async move {
        let running = activity.begin_request();
        let response = endpoint.answer(request, activity).await;
        Ok::<_, Infallible>(response.map(|body| Reply {
            body,
            _running: running,
        }))
    });
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD)
        .max_buf_size(MAX_BUFFER)
        .serve_connection(TokioIo::new(socket), service);
    let mut is_closing = false;
    let result = std::future::poll_fn(|cx| {
        // Polled first, so that a request that has already arrived is answered.
        let mut state = Pin::new(&mut connection).poll(cx);
        if state.is_pending() && activity.is_draining() && !std::mem::replace(&mut is_closing, true) {
            Pin::new(&mut connection).graceful_shutdown();
            state = Pin::new(&mut connection).poll(cx);
        }
        if state.is_pending() && !is_closing && activity.should_rest() {
            Poll::Ready(None)
        } else {
            state.map(Some)
        }
    });
    match result.await {
        None => End::Idle(connection.into_parts().read_buf),
        Some(Ok(())) if activity.has_unread_body() => End::Refused,
        Some(Ok(())) => End::Closed,
        Some(Err(error)) => {
            tracing::debug!(peer = %activity.peer, %error, "connection broke");
            if error.is_parse() { End::Refused } else { End::Closed }
        }
    }
}

/// Answers SlowDown without the buffers that it would take to parse the request.
async fn refuse(mut stream: impl Stream, endpoint: &Endpoint) {
    let response = Error::slow_down().into_response();
    let status = response.status();
    endpoint.recorder.count_unread(status);
    let document = response
        .into_body()
        .next_piece()
        .await
        .ok()
        .flatten()
        .unwrap_or_default();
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
    loop {
        let discard = std::future::poll_fn(|cx| poll_input::<{ 32 << 10 }, _>(&mut stream, cx, |_| ()));
        let Ok(Some(())) = timeout(LINGER, discard).await else {
            return;
        };
    }
}

/// Reads into the stack, so that waiting costs no memory. `None` once the client has closed.
fn poll_input<const SIZE: usize, T>(
    stream: &mut impl Stream,
    cx: &mut Context<'_>,
    take: impl FnOnce(&[u8]) -> T,
) -> Poll<Option<T>> {
    let mut space = [MaybeUninit::uninit(); SIZE];
    let mut buffer = ReadBuf::uninit(&mut space);
    let result = ready!(Pin::new(stream).poll_read(cx, &mut buffer));
    Poll::Ready((result.is_ok() && !buffer.filled().is_empty()).then(|| take(buffer.filled())))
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
