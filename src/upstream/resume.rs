//! Carries a relayed GET on from where its body broke, if the same version is still there.

use std::ops::Range;

use bytes::Bytes;
use futures_util::stream;
use http::HeaderValue;
use http::header::{ETAG, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE, RANGE};

use super::outline::Outline;
use super::retry::{Retrying, backoff};
use crate::s3::{Body, ByteRange, Error, Operation, Response, Version};

/// Breaks in a row with next to nothing between them.
const MOST_BREAKS: u32 = 3;
/// A body that came this far since it last broke is getting somewhere.
const PROGRESS: u64 = 64 << 10;

pub fn when_broken(response: Response, mut request: Outline, upstream: &Retrying) -> Response {
    let is_resumable = request.operation == Operation::GetObject && matches!(response.body(), Body::Streaming(_));
    let version = is_resumable.then(|| Version::of_reply(response.status(), response.headers())).flatten();
    let Some(((version, left), etag)) = version.zip(response.headers().get(ETAG)) else { return response };
    for settled in [IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_UNMODIFIED_SINCE, IF_RANGE] {
        request.headers.remove(settled);
    }
    request.headers.insert(IF_MATCH, etag.clone());
    // S3 takes no range beside a part's number, and Content-Range has told where the part lies.
    request.query.retain(|name| name != "partNumber");
    response.map(|body| {
        let broke_at = left.start;
        let download = Download { upstream: upstream.clone(), request, version, left, body, breaks: 0, broke_at };
        Body::from_stream(stream::try_unfold(download, |mut download| async {
            Ok(download.next_piece().await?.map(|piece| (piece, download)))
        }))
    })
}

struct Download {
    upstream: Retrying,
    request: Outline,
    version: Version,
    left: Range<u64>,
    body: Body,
    breaks: u32,
    broke_at: u64,
}

impl Download {
    async fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        while !self.left.is_empty() {
            let fault = match self.body.next_piece().await {
                Ok(Some(piece)) if piece.len() as u64 > self.left.end - self.left.start => {
                    return Err(Error::unavailable("The upstream sent more than it announced."));
                }
                Ok(Some(piece)) => {
                    self.left.start += piece.len() as u64;
                    return Ok(Some(piece));
                }
                Ok(None) => Error::unavailable("The upstream sent less than it announced."),
                Err(error) => error,
            };
            self.body = Body::Empty;
            self.body = self.ask_for_the_rest().await.ok_or(fault)?;
        }
        Ok(None)
    }

    async fn ask_for_the_rest(&mut self) -> Option<Body> {
        self.breaks = if self.left.start - self.broke_at >= PROGRESS { 1 } else { self.breaks + 1 };
        self.broke_at = self.left.start;
        if self.breaks > MOST_BREAKS {
            return None;
        }
        tokio::time::sleep(backoff(self.breaks)).await;
        self.request.headers.insert(RANGE, HeaderValue::try_from(ByteRange::of(&self.left).to_string()).ok()?);
        let response = self.upstream.read_again(&self.request).await.ok()?;
        // Some stores ignore If-Match, and some Range.
        let (version, span) = Version::of_reply(response.status(), response.headers())?;
        (version == self.version && span == self.left).then(|| response.into_body())
    }
}
