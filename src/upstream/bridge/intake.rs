//! Bodies on their way into a store.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::header::TRANSFER_ENCODING;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use parking_lot::Mutex;

use crate::s3::copy::check_size;
use crate::s3::{Body, Error, Name, Operation, Payload, Request};

/// How a request's body ended, which the store that consumed it cannot be relied on to tell.
#[derive(Default)]
pub struct Ending {
    pub error: Option<Error>,
    pub trailers: HeaderMap,
}

pub fn watch(request: &mut Request) -> Arc<Mutex<Ending>> {
    let ending = Arc::new(Mutex::new(Ending::default()));
    let (on_error, on_frame) = (ending.clone(), ending.clone());
    let body = std::mem::take(&mut request.payload.body);
    request.payload.length = request.payload.length.or(body.size_hint().exact());
    let body = body.inspect_err(move |error| on_error.lock().error = Some(error.clone()));
    request.payload.body = Body::new(body.inspect_frame(move |frame| {
        if let Some(trailers) = frame.trailers_ref() {
            on_frame.lock().trailers = trailers.clone();
        }
    }));
    ending
}

/// The size and the data of a PUT.
pub fn upload(request: &mut Request) -> Result<(u64, Body), Error> {
    let missing = || {
        Error::new(
            StatusCode::LENGTH_REQUIRED,
            "MissingContentLength",
            "An upload needs a length.",
        )
    };
    let size = check_size(request.payload.length.ok_or_else(missing)?)?;
    Ok((size, exactly(size, std::mem::take(&mut request.payload.body))))
}

/// `body`, but failing before its end unless it has these checksums.
pub fn verified(mut checksums: HeaderMap, body: Body) -> Result<Body, Error> {
    if checksums.is_empty() {
        return Ok(body);
    }
    checksums.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    let mut upload = Request {
        headers: checksums,
        ..Request::new(Operation::PutObject, Method::PUT, Name::service())
    };
    Ok(Payload::decode(&mut upload, body, None)?.body)
}

/// Gives out the last of `size` bytes only once `body` has ended cleanly right after them. So a store that commits
/// on receiving its last byte never commits a bad body.
pub fn exactly(size: u64, body: Body) -> Body {
    let wrong_length = || Error::bad_request("IncompleteBody", "The body does not have the declared length.");
    Body::from_stream(stream::try_unfold(Some((body, size)), move |state| async move {
        let Some((mut body, left)) = state else { return Ok(None) };
        let piece = if left == 0 {
            Bytes::new()
        } else {
            body.next_piece().await?.ok_or_else(wrong_length)?
        };
        let left = left.checked_sub(piece.len() as u64).ok_or_else(wrong_length)?;
        if left > 0 {
            return Ok(Some((piece, Some((body, left)))));
        }
        while let Some(excess) = body.next_piece().await? {
            if !excess.is_empty() {
                return Err(wrong_length());
            }
        }
        Ok(Some((piece, None)))
    }))
}
