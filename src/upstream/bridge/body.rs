//! Bodies on their way into a store.

use bytes::Bytes;
use futures_util::stream;

use crate::s3::{Body, Error};

/// Gives out the last of `size` bytes only once `body` has ended cleanly right after them. So a store that commits
/// on receiving its last byte never commits a bad body.
pub fn exactly(size: u64, body: Body) -> Body {
    Body::from_stream(stream::try_unfold(Some((body, size)), move |state| async move {
        let Some((mut body, left)) = state else { return Ok(None) };
        let piece = if left == 0 {
            Bytes::new()
        } else {
            body.next_piece().await?.ok_or_else(Error::wrong_length)?
        };
        let left = left.checked_sub(piece.len() as u64).ok_or_else(Error::wrong_length)?;
        if left > 0 {
            return Ok(Some((piece, Some((body, left)))));
        }
        while let Some(excess) = body.next_piece().await? {
            if !excess.is_empty() {
                return Err(Error::wrong_length());
            }
        }
        Ok(Some((piece, None)))
    }))
}
