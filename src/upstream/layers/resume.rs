//! Carries a relayed GET on from where its body broke, if the same version is still there.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream;
use http::HeaderValue;
use http::header::{ETAG, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE, RANGE};
use prometheus::IntCounter;

use crate::s3::{Body, ByteRange, Error, Operation, Request, Response, Version};
use crate::upstream::progress::{Breaks, next_piece_of};
use crate::upstream::request_head::RequestHead;
use crate::upstream::{Failure, Upstream};

#[derive(Clone)]
pub struct Resuming {
    store: Arc<dyn Upstream>,
    retries: IntCounter,
}

impl Resuming {
    pub fn new(store: Arc<dyn Upstream>, retries: IntCounter) -> Self {
        Self { store, retries }
    }
}

#[async_trait]
impl Upstream for Resuming {
    fn below(&self) -> Option<&dyn Upstream> {
        Some(&*self.store)
    }

    async fn send(&self, request: Request) -> Result<Response, Failure> {
        if request.operation != Operation::GetObject || request.is_fill || request.is_prefetch {
            return self.store.send(request).await;
        }
        let (request, _) = RequestHead::split(request);
        let response = self.store.send(request.to_request()).await?;
        Ok(resumable(response, request, self))
    }
}

fn resumable(response: Response, mut request: RequestHead, upstream: &Resuming) -> Response {
    if !matches!(response.body(), Body::Streaming(_)) {
        return response;
    }
    let version = Version::of_reply(response.status(), response.headers());
    let Some(((version, left), etag)) = version.zip(response.headers().get(ETAG)) else {
        return response;
    };
    for settled in [IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_UNMODIFIED_SINCE, IF_RANGE] {
        request.headers.remove(settled);
    }
    request.headers.insert(IF_MATCH, etag.clone());
    // S3 takes no range beside a part's number, and Content-Range has told where the part lies.
    request.query.retain(|name| name != "partNumber");
    response.map(|body| {
        let download = Download {
            upstream: upstream.clone(),
            request,
            version,
            left,
            body,
            breaks: Breaks::default(),
        };
        Body::from_stream(stream::try_unfold(download, |mut download| async {
            Ok(download.next_piece().await?.map(|piece| (piece, download)))
        }))
    })
}

struct Download {
    upstream: Resuming,
    request: RequestHead,
    version: Version,
    left: Range<u64>,
    body: Body,
    breaks: Breaks,
}

impl Download {
    async fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        while !self.left.is_empty() {
            let fault = match next_piece_of(&mut self.body, &mut self.left).await {
                Ok(piece) => return Ok(Some(piece)),
                Err(error) => error,
            };
            self.body = Body::Empty;
            self.body = self.ask_for_the_rest().await.ok_or(fault)?;
        }
        Ok(None)
    }

    async fn ask_for_the_rest(&mut self) -> Option<Body> {
        tokio::time::sleep(self.breaks.pause_after(self.left.start)?).await;
        self.request.headers.insert(
            RANGE,
            HeaderValue::try_from(ByteRange::of(&self.left).to_string()).ok()?,
        );
        self.upstream.retries.inc();
        let response = self.upstream.store.send(self.request.to_request()).await.ok()?;
        // Some stores ignore `If-Match` and some ignore `Range`, so the answer's version and span are checked.
        let (version, span) = Version::of_reply(response.status(), response.headers())?;
        if version != self.version || span != self.left {
            return None;
        }
        Some(response.into_body())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::s3::{ContentRange, header};
    use crate::upstream::layers::scripted::{Scripted, request, streamed};

    const DATA: &[u8] = b"0123456789";

    fn asked(request: &Request) -> Range<u64> {
        header(&request.headers, RANGE).map_or(0..10, |text| ByteRange::parse(text).unwrap().resolve(10).unwrap())
    }

    /// Breaks after `most` bytes.
    fn reply(etag: &str, span: Range<u64>, most: usize) -> Response {
        let data = &DATA[span.start as usize..span.end as usize];
        let head = http::Response::builder().status(206).header(ETAG, etag);
        let head = head.header("content-range", ContentRange { span, size: 10 }.to_string());
        head.body(streamed(&data[..most.min(data.len())], most < data.len()))
            .unwrap()
    }

    async fn read(store: &Scripted, request: Request) -> Result<Bytes, Error> {
        store
            .upstream
            .send(request)
            .await
            .unwrap()
            .into_body()
            .read_all(100)
            .await
    }

    #[tokio::test(start_paused = true)]
    async fn a_range_carries_on_pinned_to_its_version() {
        let store = Scripted::new(|_, request| (1, Ok(reply("\"a\"", asked(request), 3))));
        let mut get = request(Operation::GetObject);
        get.headers.insert(RANGE, HeaderValue::from_static("bytes=-8"));
        assert_eq!(read(&store, get).await.unwrap(), "23456789");
        let seen = store.seen.lock();
        assert_eq!(
            (header(&seen[2], RANGE), header(&seen[2], IF_MATCH)),
            (Some("bytes=8-9"), Some("\"a\""))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn other_bytes_are_never_spliced_in() {
        for (first, second, ignores_range) in [("a", "b", false), ("a", "a", true), ("W/\"a\"", "W/\"a\"", false)] {
            let store = Scripted::new(move |turn, request| match turn {
                0 => (1, Ok(reply(first, 0..10, 3))),
                _ => (
                    1,
                    Ok(reply(second, if ignores_range { 0..10 } else { asked(request) }, 10)),
                ),
            });
            assert_eq!(
                read(&store, request(Operation::GetObject)).await.unwrap_err().message,
                "cut"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_gets_nowhere_is_given_up_and_a_fill_is_left_alone() {
        let store = Scripted::new(|_, request| (1, Ok(reply("a", asked(request), 0))));
        assert!(read(&store, request(Operation::GetObject)).await.is_err());
        assert_eq!(store.requests(), 4);
        let mut fill = request(Operation::GetObject);
        fill.is_fill = true;
        assert!(read(&store, fill).await.is_err());
        assert_eq!(store.requests(), 5);
    }
}
