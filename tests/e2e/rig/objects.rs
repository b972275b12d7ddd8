//! As much of S3's operations as the tests use.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::sigv4::{decode, sha256};
use super::text;

pub type Answer = Response<Bytes>;

pub fn refuse(status: u16, code: &str) -> Answer {
    Response::builder()
        .status(status)
        .body(format!("<Error><Code>{code}</Code></Error>").into())
        .unwrap()
}

#[derive(Default)]
pub struct Objects {
    /// Data and ETag, by decoded path.
    stored: HashMap<String, (Bytes, String)>,
    parts: BTreeMap<u32, Bytes>,
}

impl Objects {
    pub fn get(&self, path: &str) -> Option<Bytes> {
        self.stored.get(path).map(|(data, _)| data.clone())
    }

    pub fn put(&mut self, path: &str, data: Bytes) -> Answer {
        let etag = format!("\"{}\"", &sha256(&data)[..32]);
        self.stored.insert(path.to_owned(), (data, etag.clone()));
        Response::builder().header("etag", etag).body(Bytes::new()).unwrap()
    }

    pub fn answer(&mut self, head: &Parts, data: Bytes) -> Answer {
        let path = decode(head.uri.path());
        let query: HashMap<_, _> = url::form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes()).collect();
        let document = |text: &'static str| Response::new(text.into());
        match head.method.as_str() {
            "GET" | "HEAD" if !path[1..].contains('/') => document("<ListBucketResult></ListBucketResult>"),
            "GET" | "HEAD" => self.read(&path, head),
            "POST" if query.contains_key("uploads") => document("<Result><UploadId>a/b+c</UploadId></Result>"),
            _ if query.get("uploadId").is_some_and(|id| id != "a/b+c") => refuse(404, "NoSuchUpload"),
            "PUT" if query.contains_key("uploadId") => {
                self.parts.insert(query["partNumber"].parse().unwrap(), data);
                document("")
            }
            "POST" if query.contains_key("uploadId") => {
                let whole = std::mem::take(&mut self.parts)
                    .into_values()
                    .collect::<Vec<_>>()
                    .concat();
                self.put(&path, whole.into())
                    .map(|_| "<CompleteMultipartUploadResult/>".into())
            }
            "PUT" if head.headers.contains_key("if-none-match") && self.stored.contains_key(&path) => {
                refuse(412, "PreconditionFailed")
            }
            "PUT" => self.put(&path, data),
            "DELETE" => {
                self.stored.remove(&path);
                Response::builder().status(204).body(Bytes::new()).unwrap()
            }
            _ => refuse(501, "NotImplemented"),
        }
    }

    fn read(&self, path: &str, head: &Parts) -> Answer {
        let Some((data, etag)) = self.stored.get(path) else {
            return refuse(404, "NoSuchKey");
        };
        let (header, size) = (|name| text(&head.headers, name), data.len());
        if !["", etag].contains(&header("if-match")) {
            return refuse(412, "PreconditionFailed");
        }
        let reply = Response::builder()
            .header("etag", etag)
            .header("last-modified", "Wed, 01 Jan 2025 00:00:00 GMT");
        if header("if-none-match") == etag {
            return reply.status(304).body(Bytes::new()).unwrap();
        }
        let range = header("range")
            .strip_prefix("bytes=")
            .and_then(|range| range.split_once('-'));
        let span = match range.map(|(first, last)| (first.parse::<usize>().ok(), last.parse::<usize>().ok())) {
            Some((Some(first), last)) => first..last.map_or(size, |last| size.min(last + 1)),
            Some((None, Some(length))) => size.saturating_sub(length)..size,
            _ => return reply.body(data.clone()).unwrap(),
        };
        if span.is_empty() {
            return refuse(416, "InvalidRange");
        }
        let reply = reply
            .status(206)
            .header("content-range", format!("bytes {}-{}/{size}", span.start, span.end - 1));
        reply.body(data.slice(span)).unwrap()
    }
}
