//! A request's body on its way to the store, and how far it has come.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::framing;
use crate::s3::{Body, Error, Payload, payload};

const UNSIGNED: HeaderValue = HeaderValue::from_static(payload::UNSIGNED);
const WITH_TRAILER: HeaderValue = HeaderValue::from_static("STREAMING-UNSIGNED-PAYLOAD-TRAILER");
const HASH_OF_NOTHING: HeaderValue = HeaderValue::from_static(payload::EMPTY_SHA256);

/// How long the store may take none of an upload's bytes.
const LONGEST_STALL: Duration = Duration::from_secs(60);
const LARGEST_REPLAYABLE: u64 = 64 << 10;

/// Gives out its last bytes only once its source has ended well, so the store never has the whole of a bad body.
#[derive(Default)]
pub struct Upload {
    /// `None` when all is sent.
    source: Option<Body>,
    /// Of a declared length.
    left: Option<u64>,
    last_piece: Option<Bytes>,
    progress: Progress,
}

impl Upload {
    /// Also sets the headers that describe the body.
    pub async fn prepare(payload: Payload, method: &Method, headers: &mut HeaderMap) -> Result<Self, Error> {
        let Payload {
            mut body,
            mut length,
            sha256,
            trailer,
        } = payload;
        if trailer.is_some() || payload::names_framing(headers) {
            payload::set_framing(headers, trailer.is_some());
        }
        let mut hash = sha256.unwrap_or(if length == Some(0) { HASH_OF_NOTHING } else { UNSIGNED });
        if let Some(trailer) = trailer {
            headers
                .extend(length.map(|length| (HeaderName::from_static("x-amz-decoded-content-length"), length.into())));
            headers.insert("x-amz-trailer", trailer.clone().into());
            length = length.and_then(|length| framing::framed_length(length, &trailer));
            (body, hash) = (framing::frame(body, trailer), WITH_TRAILER);
        }
        headers.insert(&payload::CONTENT_SHA256, hash);
        if let Some(length) = length.filter(|length| *length > 0 || matches!(*method, Method::PUT | Method::POST)) {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        if length == Some(0) {
            // The head is the whole request, so the body must verify first.
            body.read_all(0).await?;
            return Ok(Self::default());
        }
        let progress = Progress::default();
        progress.0.lock().is_unfinished = true;
        Ok(Self {
            source: Some(body),
            left: length,
            last_piece: None,
            progress,
        })
    }

    pub fn has_data(&self) -> bool {
        self.source.is_some()
    }

    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        while let Some(source) = &mut self.source {
            let Some(frame) = std::task::ready!(http_body::Body::poll_frame(Pin::new(source), cx)).transpose()? else {
                if self.left.is_some_and(|left| left > 0) {
                    return Poll::Ready(Err(wrong_length()));
                }
                self.source = None;
                break;
            };
            let Some(piece) = frame.into_data().ok().filter(|piece| !piece.is_empty()) else {
                continue;
            };
            if let Some(left) = &mut self.left {
                *left = left.checked_sub(piece.len() as u64).ok_or_else(wrong_length)?;
            }
            if self.left != Some(0) {
                return Poll::Ready(Ok(Some(piece)));
            }
            self.last_piece = Some(piece);
        }
        Poll::Ready(Ok(self.last_piece.take()))
    }
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        let piece = this.poll_piece(cx);
        let mut state = this.progress.0.lock();
        if state.is_stopped {
            // An error would close the connection, on which a refusal may still be arriving.
            this.source = Some(Body::from_stream(stream::pending()));
            return Poll::Pending;
        }
        state.moved = piece.is_ready().then(Instant::now);
        state.is_unfinished = this.source.is_some();
        if let Poll::Ready(Err(error)) = &piece {
            state.error = Some(error.clone());
        }
        piece.map(|piece| piece.transpose().map(|piece| piece.map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_none()
    }
}

/// Shared between an upload, which its connection owns, and the request that waits for the answer.
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// When the connection last took bytes; `None` while it is the client that holds things up.
    moved: Option<Instant>,
    is_unfinished: bool,
    is_stopped: bool,
    error: Option<Error>,
}

impl Progress {
    pub fn start(&self) {
        self.0.lock().moved = Some(Instant::now());
    }

    /// The connection gets no more bytes.
    pub fn stop(&self) {
        self.0.lock().is_stopped = true;
    }

    /// Whether the connection has taken the last byte.
    pub fn is_sent(&self) -> bool {
        !self.0.lock().is_unfinished
    }

    /// The body's own failure.
    pub fn error(&self) -> Option<Error> {
        self.0.lock().error.clone()
    }

    /// Returns when the store has stopped taking bytes, or has had them all for `patience`.
    pub async fn stalled(&self, patience: Duration) {
        loop {
            let (now, moved) = (Instant::now(), self.0.lock().moved);
            let deadline = moved.unwrap_or(now) + if self.is_sent() { patience } else { LONGEST_STALL };
            if deadline <= now {
                return;
            }
            sleep_until(deadline).await;
        }
    }
}

/// A small payload, read and verified, that can be signed again for another region or with new keys.
#[derive(Default)]
pub struct Replayable {
    data: Bytes,
    trailers: Option<HeaderMap>,
    sha256: Option<HeaderValue>,
    trailer: Option<HeaderName>,
}

impl Replayable {
    pub fn has_room_for(payload: &Payload) -> bool {
        payload.length.is_some_and(|length| length <= LARGEST_REPLAYABLE)
    }

    pub async fn read(payload: Payload) -> Result<Self, Error> {
        let Payload {
            mut body,
            length,
            sha256,
            trailer,
        } = payload;
        let (mut data, mut trailers) = (Vec::new(), None);
        while data.len() as u64 <= LARGEST_REPLAYABLE
            && let Some(frame) = body.frame().await
        {
            match frame?.into_data() {
                Ok(piece) => data.extend_from_slice(&piece),
                Err(frame) => trailers = frame.into_trailers().ok(),
            }
        }
        if length != Some(data.len() as u64) {
            return Err(wrong_length());
        }
        Ok(Self {
            data: data.into(),
            trailers,
            sha256,
            trailer,
        })
    }

    pub fn payload(&self) -> Payload {
        let mut payload = Payload {
            sha256: self.sha256.clone(),
            trailer: self.trailer.clone(),
            ..self.data.clone().into()
        };
        if let Some(trailers) = &self.trailers {
            let frames = [
                Ok(Frame::data(self.data.clone())),
                Ok(Frame::trailers(trailers.clone())),
            ];
            payload.body = Body::new(StreamBody::new(stream::iter(frames)));
        }
        payload
    }
}

fn wrong_length() -> Error {
    Error::bad_request("IncompleteBody", "The body does not have its declared length.")
}
