//! The one body type of requests and responses.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt};
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};

use super::Error;

/// A body that ends in an error breaks its connection, so a short one is never taken for whole.
#[derive(Debug, Default)]
pub enum Body {
    #[default]
    Empty,
    Whole(Bytes),
    Streaming(UnsyncBoxBody<Bytes, Error>),
}

impl Body {
    pub fn new(body: impl http_body::Body<Data = Bytes, Error = Error> + Send + 'static) -> Self {
        Self::Streaming(body.boxed_unsync())
    }

    pub fn from_stream(stream: impl Stream<Item = Result<Bytes, Error>> + Send + 'static) -> Self {
        Self::new(StreamBody::new(stream.map_ok(Frame::data)))
    }

    pub fn from_pieces(pieces: Vec<Bytes>) -> Self {
        Self::from_stream(futures_util::stream::iter(pieces.into_iter().map(Ok)))
    }

    /// The next piece of data, skipping trailers.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        while let Some(frame) = self.frame().await {
            if let Ok(data) = frame?.into_data() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    /// All of the data, if it is at most `limit` bytes.
    pub async fn read_all(mut self, limit: usize) -> Result<Bytes, Error> {
        let mut all = BytesMut::new();
        while let Some(piece) = self.next_piece().await? {
            if all.len() + piece.len() > limit {
                return Err(Error::bad_request(
                    "MaxMessageLengthExceeded",
                    format!("The body is over {limit} bytes."),
                ));
            }
            all.extend_from_slice(&piece);
        }
        Ok(all.freeze())
    }
}

/// Keeps `guard` until the body has been dropped.
pub fn holding(body: Body, guard: impl Send) -> impl http_body::Body<Data = Bytes, Error = Error> + Send {
    body.inspect_frame(move |_| {
        let _held = &guard;
    })
}

impl<T: Into<Bytes>> From<T> for Body {
    fn from(data: T) -> Self {
        let data = data.into();
        if data.is_empty() {
            Self::Empty
        } else {
            Self::Whole(data)
        }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        if let Self::Streaming(body) = this {
            return Pin::new(body).poll_frame(cx);
        }
        Poll::Ready(match std::mem::take(this) {
            Self::Whole(data) => Some(Ok(Frame::data(data))),
            _ => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Empty => true,
            Self::Whole(_) => false,
            Self::Streaming(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Empty => SizeHint::with_exact(0),
            Self::Whole(data) => SizeHint::with_exact(data.len() as u64),
            Self::Streaming(body) => body.size_hint(),
        }
    }
}
