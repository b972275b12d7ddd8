//! A terse S3 client of one bucket of an [`Upstream`].

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::HeaderMap;
use md5::{Digest, Md5};

use crate::s3::xml::{self, Element};
use crate::s3::{Request, encode_component, encode_path};
use crate::upstream::Upstream;

pub type Headers<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone)]
pub struct Client {
    pub upstream: Arc<dyn Upstream>,
    pub bucket: String,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    /// The text in every element of that name, at any depth.
    pub fn all(&self, name: &str) -> Vec<String> {
        fn text(element: &Element) -> String {
            if element.children.is_empty() {
                element.text.clone()
            } else {
                element.children.iter().map(text).collect()
            }
        }
        fn find(element: &Element, name: &str) -> Vec<String> {
            let below = element.children.iter().flat_map(|child| find(child, name));
            if element.name == name {
                vec![text(element)]
            } else {
                below.collect()
            }
        }
        xml::parse(&self.body).map_or(Vec::new(), |document| find(&document, name))
    }

    pub fn one(&self, name: &str) -> String {
        self.all(name).into_iter().next().unwrap_or_default()
    }

    /// As in `404 NoSuchKey`.
    pub fn refusal(&self) -> String {
        format!("{} {}", self.status, self.one("Code"))
    }
}

impl Client {
    /// `line` is a method, and a URL relative to the bucket.
    pub fn request(&self, line: &str, headers: Headers, body: impl Into<Bytes>) -> Request {
        let (method, target) = line.split_once(' ').unwrap_or((line, ""));
        let mut head = http::Request::builder()
            .method(method)
            .uri(format!("/{}/{target}", self.bucket));
        for (name, value) in headers {
            head = head.header(*name, *value);
        }
        Request {
            payload: body.into().into(),
            ..Request::parse(head.body(()).unwrap().into_parts().0, None).unwrap()
        }
    }

    pub async fn send(&self, line: &str, headers: Headers<'_>, body: impl Into<Bytes>) -> Answer {
        let sent = self.upstream.send(self.request(line, headers, body)).await;
        let (head, body) = sent.unwrap_or_else(|failure| panic!("{line}: {failure}")).into_parts();
        Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.read_all(usize::MAX).await.unwrap(),
        }
    }

    pub async fn ok(&self, line: &str, headers: Headers<'_>, body: impl Into<Bytes>) -> Answer {
        let answer = self.send(line, headers, body).await;
        assert!((200..300).contains(&answer.status), "{line}: {answer:?}");
        answer
    }

    /// Gives the ETag.
    pub async fn put(&self, key: &str, body: impl Into<Bytes>) -> String {
        self.ok(&format!("PUT {}", encode_path(key)), &[], body)
            .await
            .header("etag")
            .to_owned()
    }

    pub async fn get(&self, key: &str) -> Answer {
        self.send(&format!("GET {}", encode_path(key)), &[], "").await
    }

    /// The keys and common prefixes of all pages, each page's in order.
    pub async fn list(&self, query: &str) -> Vec<String> {
        let (mut found, mut position) = (Vec::new(), String::new());
        loop {
            let page = self.ok(&format!("GET ?{query}{position}"), &[], "").await;
            let mut entries = [page.all("Key"), page.all("CommonPrefixes")].concat();
            assert!(page.all("Key").is_sorted(), "{query}: {entries:?}");
            entries.sort();
            found.extend(entries);
            if page.one("IsTruncated") != "true" {
                return found;
            }
            let next = match query.contains("list-type=2") {
                true => format!(
                    "&continuation-token={}",
                    encode_component(&page.one("NextContinuationToken"))
                ),
                false => format!("&marker={}", encode_component(&page.one("NextMarker"))),
            };
            assert_ne!(
                std::mem::replace(&mut position, next),
                position,
                "{query} does not advance"
            );
        }
    }

    pub async fn delete_many(&self, keys: &[&str]) -> Answer {
        let children = keys
            .iter()
            .map(|key| Element::new("Object").with_text("Key", key))
            .collect();
        let body = Element {
            children,
            ..Element::new("Delete")
        }
        .to_document();
        self.send(
            "POST ?delete",
            &[("content-md5", &BASE64_STANDARD.encode(Md5::digest(&body)))],
            body,
        )
        .await
    }

    /// Gives the upload's id.
    pub async fn begin(&self, key: &str, headers: Headers<'_>) -> String {
        self.ok(&format!("POST {key}?uploads"), headers, "")
            .await
            .one("UploadId")
    }

    /// Gives the part's ETag.
    pub async fn put_part(&self, key: &str, id: &str, number: usize, body: impl Into<Bytes>) -> String {
        self.ok(&format!("PUT {key}?uploadId={id}&partNumber={number}"), &[], body)
            .await
            .header("etag")
            .to_owned()
    }

    pub async fn complete(&self, key: &str, id: &str, parts: &[(usize, &str)], headers: Headers<'_>) -> Answer {
        let part = |(number, etag): &(usize, &str)| {
            Element::new("Part")
                .with_text("PartNumber", number)
                .with_text("ETag", etag)
        };
        let document = Element {
            children: parts.iter().map(part).collect(),
            ..Element::new("CompleteMultipartUpload")
        };
        self.send(&format!("POST {key}?uploadId={id}"), headers, document.to_document())
            .await
    }
}
