//! Serves a real bucket, or a prefix of one, under another name. Clients can neither see nor leave the prefix.

mod names;
mod replies;

use std::sync::Arc;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use http::HeaderValue;
use md5::{Digest, Md5};

use self::names::Names;
use crate::config;
use crate::s3::xml::{self, Element};
use crate::s3::{Error, Name, Operation, Query, Request, Response, minio};
use crate::upstream::keepalive::with_keepalive;
use crate::upstream::request_head::RequestHead;
use crate::upstream::{Failure, Upstream};

/// S3 sends empty pages where it has passed over many deleted keys. This many in a row are followed.
const MAX_EMPTY_PAGES: usize = 100;

/// `inner` itself, if the settings map nothing.
pub fn wrap(inner: Arc<dyn Upstream>, settings: &config::Upstream) -> Arc<dyn Upstream> {
    let Some(real_bucket) = settings.real_bucket.clone() else {
        return inner;
    };
    let bucket = settings.bucket.clone().unwrap_or_else(|| real_bucket.clone());
    if bucket == real_bucket && settings.prefix.is_empty() {
        return inner;
    }
    Arc::new(Mount {
        inner,
        names: Arc::new(Names {
            bucket,
            real_bucket,
            prefix: settings.prefix.clone(),
        }),
    })
}

struct Mount {
    inner: Arc<dyn Upstream>,
    names: Arc<Names>,
}

#[async_trait]
impl Upstream for Mount {
    fn below(&self) -> Option<&dyn Upstream> {
        Some(&*self.inner)
    }

    async fn send(&self, mut request: Request) -> Result<Response, Failure> {
        use Operation::*;
        let operation = request.operation;
        let name = request.name.clone();
        let query = request.query.clone();
        if let Err(refusal) = self.names.map_request(&mut request) {
            return Ok(refusal.into_response());
        }
        if !self.names.prefix.is_empty() && matches!(operation, DeleteObjects | RestoreObject) {
            let body = std::mem::take(&mut request.payload.body)
                .read_all(xml::MAX_BODY)
                .await?;
            match self.names.map_document(operation, &body) {
                Ok(document) => replace_body(&mut request, document),
                Err(refusal) => return Ok(refusal.into_response()),
            }
        }
        if !self.names.prefix.is_empty() && operation == ListObjectsV2 {
            return self.list(RequestHead::split(request).0, &name, &query).await;
        }
        let response = self
            .inner
            .send(request)
            .await
            .map_err(|failure| self.names.unmap_failure(failure))?;
        if response.status().is_success() && matches!(operation, CompleteMultipartUpload | CopyObject | UploadPartCopy)
        {
            let names = self.names.clone();
            let about_the_write = replies::without_names(response.headers());
            let unmapped = async move { names.unmap_reply(operation, &name, response).await };
            let mut response = with_keepalive(unmapped).await?;
            response.headers_mut().extend(about_the_write);
            return Ok(response);
        }
        self.names.unmap_reply(operation, &name, response).await
    }
}

impl Mount {
    /// A store's continuation token may reveal the real key, with the hidden prefix. So clients get a token of ours,
    /// which holds the key to start after, without that prefix.
    async fn list(&self, mut request: RequestHead, name: &Name, asked: &Query) -> Result<Response, Failure> {
        for _ in 0..MAX_EMPTY_PAGES {
            let sent = self.inner.send(request.to_request()).await;
            let response = sent.map_err(|failure| self.names.unmap_failure(failure))?;
            if !response.status().is_success() {
                return self.names.unmap_reply(request.operation, name, response).await;
            }
            let (head, mut page) = replies::read(response, false).await?;
            let next = page
                .text_of("NextContinuationToken")
                .filter(|token| !token.is_empty())
                .map(str::to_owned);
            self.names.unmap_document(&mut page, name);
            page.children
                .retain(|child| !child.name.ends_with("ContinuationToken") && child.name != "StartAfter");
            match (next, replies::end_of(&page)) {
                (Some(token), None) if asked.get("max-keys") != Some("0") => {
                    request.query.set("continuation-token", token);
                    continue;
                }
                (Some(token), Some(mut end)) => {
                    // MinIO may lose keys unless it gets its tag back. A key that only looks like a tag is left alone.
                    if let Some(tag) = minio::tag_of_token(&token)
                        && !end.ends_with(&tag)
                    {
                        end.push_str(&tag);
                    }
                    page = page.with_text("NextContinuationToken", BASE64_URL_SAFE_NO_PAD.encode(end))
                }
                _ => {}
            }
            return Ok(replies::write(head, &replies::with_echoes(page, asked)));
        }
        Err(Error::unavailable("The store keeps sending empty pages of this listing.").into())
    }
}

/// Gives the request a new body, and removes the hashes and checksums of the client's body.
fn replace_body(request: &mut Request, document: Element) {
    let body = Bytes::from(document.to_document());
    let describes_body = |name: &str| {
        name.contains("checksum")
            || name.ends_with("content-length")
            || ["content-encoding", "x-amz-trailer"].contains(&name)
    };
    let stale: Vec<_> = request
        .headers
        .keys()
        .filter(|name| describes_body(name.as_str()))
        .cloned()
        .collect();
    for name in stale {
        request.headers.remove(name);
    }
    if let Ok(md5) = HeaderValue::try_from(BASE64_STANDARD.encode(Md5::digest(&body))) {
        request.headers.insert("content-md5", md5);
    }
    request.payload = body.into();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::conformance::{Client, memory};

    /// Clients of the real bucket, and of its prefix `hidden/`.
    async fn both() -> (Client, Client) {
        let real = memory("real").await;
        let (real_bucket, bucket) = (Some("real".into()), Some("part".into()));
        let settings = config::Upstream {
            real_bucket,
            bucket,
            prefix: "hidden/".into(),
            ..Default::default()
        };
        for key in ["before", "hidden/", "hidden/a", "hidden/b", "hidden0"] {
            real.put(key, key).await;
        }
        (
            Client {
                upstream: wrap(real.upstream.clone(), &settings),
                bucket: "part".into(),
            },
            real,
        )
    }

    #[tokio::test]
    async fn the_prefix_cannot_be_left() {
        let (part, real) = both().await;
        let all = real.list("").await;
        for line in [
            "GET ../before",
            "PUT a/..%5C..%5Cx",
            "GET ?prefix=../",
            "GET a?novel",
            "DELETE",
            "PUT ?policy",
            "GET ?acl",
        ] {
            assert!([400, 403].contains(&part.send(line, &[], "").await.status), "{line}");
        }
        for source in ["real/before", "part/../before"] {
            assert!([400, 403].contains(&part.send("PUT copy", &[("x-amz-copy-source", source)], "").await.status));
        }
        for key in ["../before", ""] {
            assert_eq!(part.delete_many(&["a", key]).await.status, 400);
        }
        assert_eq!(real.list("").await, all);
    }

    #[tokio::test]
    async fn a_listing_goes_on_after_a_key_that_cannot_be_read() {
        let (part, _) = both().await;
        for query in ["list-type=2&start-after=a/../x", "marker=a/../x"] {
            assert_eq!(part.ok(&format!("GET ?{query}"), &[], "").await.all("Key"), ["b"]);
        }
    }

    #[tokio::test]
    async fn the_prefix_cannot_be_seen() {
        let (part, _) = both().await;
        for query in [
            "list-type=2&max-keys=1",
            "max-keys=1",
            "list-type=2&delimiter=/&encoding-type=url&max-keys=1",
        ] {
            assert_eq!(part.list(query).await, ["a", "b"]);
            let page = part.ok(&format!("GET ?{query}"), &[], "").await;
            let token = String::from_utf8(
                BASE64_URL_SAFE_NO_PAD
                    .decode(page.one("NextContinuationToken"))
                    .unwrap(),
            )
            .unwrap();
            assert!(
                !["hidden", "real"]
                    .iter()
                    .any(|name| page.text().contains(name) || token.contains(name)),
                "{page:?}"
            );
        }
        let names = Names {
            bucket: "part".into(),
            real_bucket: "real".into(),
            prefix: "hidden/".into(),
        };
        let mut error = Element::new("Error")
            .with_text("Message", "Not allowed on arn:aws:s3:::real/hidden/a")
            .with_text("Key", "hidden/a")
            .with_text("BucketName", "real")
            .with_text("Resource", "/real/hidden/a")
            .with_text("CanonicalRequest", "GET /real/hidden/a");
        names.unmap_document(&mut error, &Name::new("part", "a").unwrap());
        let fields: Vec<_> = error.children.iter().map(|field| field.text.as_str()).collect();
        assert_eq!(fields, ["Not allowed on arn:aws:s3:::part/a", "a", "part", "/part/a"]);
    }
}
