//! One connection, from its handshake to its close.
//!
//! It has hyper's buffers only while it is active. Before its first request, and after an idle second, it is parked.

use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, ReadBuf};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::auth::User;
use super::endpoint::Endpoint;
use super::transport::activity::{Activity, MAX_BUFFER};
use super::transport::socket::{Socket, Stream};
use crate::s3::{Error, holding};

const MAX_HEAD: usize = 64 << 10;
/// As many as fit into S3's 8 KB, if each is a field of metadata.
const MAX_HEADERS: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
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

pub(super) struct Connection {
    pub endpoint: Arc<Endpoint>,
    pub activity: Arc<Activity>,
    pub user: User,
}

impl Connection {
    pub async fn serve_plain(&self, stream: impl Stream) {
        self.serve(stream, ACTIVE_BYTES).await;
    }

    pub async fn serve_tls(&self, stream: impl Stream, tls: Arc<rustls::ServerConfig>) {
        let Some(_state) = self.endpoint.proxy.lease(TLS_BYTES) else {
            return;
        };
        let Some(queue) = self.endpoint.proxy.lease(TLS_QUEUE_BYTES) else {
            return;
        };
        let handshake = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls).accept(stream)).await;
        drop(queue);
        match handshake.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => self.serve(stream, ACTIVE_BYTES + TLS_QUEUE_BYTES).await,
            Err(error) => tracing::debug!(peer = %self.activity.peer, %error, "TLS handshake failed"),
        }
    }

    /// The futures of an active connection are boxed, so that a parked connection's task is small.
    async fn serve(&self, mut stream: impl Stream, active_bytes: u64) {
        self.activity.register_task().await;
        while let Some(mut input) = self.park(&mut stream).await {
            let Some(buffers) = self.endpoint.proxy.lease(active_bytes) else {
                drop(input);
                return Box::pin(refuse(stream, &self.endpoint)).await;
            };
            let end = loop {
                let socket = Socket::new(&mut stream, input, &self.activity);
                match Box::pin(self.speak_http(socket)).await {
                    End::Idle(unparsed) if !unparsed.is_empty() => input = unparsed,
                    end => break end,
                }
            };
            drop(buffers);
            self.activity.note_buffers_freed();
            match end {
                End::Idle(_) => {}
                End::Closed => return,
                End::Refused => return Box::pin(linger(stream)).await,
            }
        }
        let _ = stream.shutdown().await;
    }

    /// Waits for the first bytes of a request; `None` if the client closes or a drain begins.
    async fn park(&self, stream: &mut impl Stream) -> Option<Bytes> {
        std::future::poll_fn(|cx| match poll_input::<1024, _>(stream, cx, Bytes::copy_from_slice) {
            Poll::Pending if self.activity.is_draining() => Poll::Ready(None),
            input => input,
        })
        .await
    }

    async fn speak_http(&self, socket: Socket<'_, impl Stream>) -> End {
        let activity = &self.activity;
        let service = service_fn(|request| async move {
            let running = activity.begin_request();
            let response = self.endpoint.answer(request, self.user, activity).await;
            activity.note_new_head();
            // The request runs until hyper has taken all of its answer.
            Ok::<_, Infallible>(response.map(|body| holding(body, running)))
        });
        let mut connection = http1::Builder::new()
            .header_read_timeout(None)
            // The socket notices a client that has gone.
            .half_close(true)
            .max_header_size(MAX_HEAD)
            .max_headers(MAX_HEADERS)
            .max_buf_size(MAX_BUFFER)
            .writev(true)
            .serve_connection(TokioIo::new(socket), service);
        let mut is_closing = false;
        let result = std::future::poll_fn(|cx| {
            // Polled first, so that a request that has already arrived is answered.
            let mut state = Pin::new(&mut connection).poll(cx);
            if state.is_pending() && activity.is_draining() && !is_closing {
                is_closing = true;
                Pin::new(&mut connection).graceful_shutdown();
                state = Pin::new(&mut connection).poll(cx);
            }
            if state.is_pending() && !is_closing && activity.should_park() {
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
        "HTTP/1.1 {status}\r\nContent-Type: application/xml\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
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
    if result.is_err() || buffer.filled().is_empty() {
        return Poll::Ready(None);
    }
    Poll::Ready(Some(take(buffer.filled())))
}
