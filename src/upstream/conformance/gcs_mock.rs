//! The part of Google Cloud Storage's XML API that the bridge uses, with generations and their preconditions.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use md5::{Digest, Md5};
use parking_lot::Mutex;

use super::listings::expected;
use crate::s3::xml::{self, Element};
use crate::s3::{Body, ByteRange, ContentRange, Name, Query, Response, header};

pub const BUCKET: &str = "lake";
pub const TOKEN: &str = "token";
const MODIFIED: (&str, &str) = ("Tue, 01 Jan 2002 00:00:00 GMT", "2002-01-01T00:00:00.123Z");

#[derive(Default)]
struct Bucket {
    objects: BTreeMap<String, (HeaderMap, Bytes)>,
    generation: u64,
}

/// Gives its URL.
pub async fn start() -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let bucket = Arc::new(Mutex::new(Bucket::default()));
    let service = hyper::service::service_fn(move |request: http::Request<Incoming>| {
        let bucket = bucket.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await?.to_bytes();
            Ok::<_, hyper::Error>(
                bucket
                    .lock()
                    .answer(&head, body)
                    .unwrap_or_else(|status| reply(status, HeaderMap::new())),
            )
        }
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service.clone()));
        }
    });
    url
}

fn reply(status: u16, headers: HeaderMap) -> Response {
    let mut response = http::Response::builder().status(status).body(Body::Empty).unwrap();
    *response.headers_mut() = headers;
    response
}

impl Bucket {
    fn answer(&mut self, head: &Parts, body: Bytes) -> Result<Response, u16> {
        let name = Name::from_path(head.uri.path(), None).unwrap();
        if header(&head.headers, "authorization") != Some(&format!("Bearer {TOKEN}")) || name.bucket() != BUCKET {
            return Err(403);
        }
        if name.key().is_empty() {
            return Ok(self.list(&Query::parse(head.uri.query().unwrap()).unwrap()));
        }
        let current = self.objects.get(name.key()).cloned();
        let generation = current
            .as_ref()
            .and_then(|(headers, _)| header(headers, "x-goog-generation"));
        if header(&head.headers, "x-goog-if-generation-match").is_some_and(|wanted| wanted != generation.unwrap_or("0"))
        {
            return Err(412);
        }
        if head.method == Method::PUT {
            return self.write(name.key(), head, body);
        }
        let (mut headers, mut data) = current.ok_or(404u16)?;
        if head.method == Method::DELETE {
            self.objects.remove(name.key());
            return Ok(reply(204, HeaderMap::new()));
        }
        assert!(
            head.method == Method::HEAD || !name.key().contains(".nearside/parts/"),
            "a part was downloaded"
        );
        // GCS would unpack the object, and ignore the range.
        assert!(!headers.contains_key("content-encoding") || header(&head.headers, "accept-encoding") == Some("gzip"));
        let range = header(&head.headers, "range").and_then(ByteRange::parse);
        if let Some(range) = range {
            let size = data.len() as u64;
            let span = range.resolve(size).ok_or(416u16)?;
            data = data.slice(span.start as usize..span.end as usize);
            headers.insert(
                "content-range",
                ContentRange { span, size }.to_string().parse().unwrap(),
            );
        }
        headers.insert("content-length", data.len().into());
        Ok(reply(if range.is_some() { 206 } else { 200 }, headers).map(|_| data.into()))
    }

    fn write(&mut self, key: &str, head: &Parts, body: Bytes) -> Result<Response, u16> {
        if head.uri.query().is_some_and(|query| query.starts_with("compose")) {
            let request = xml::parse(&body).unwrap();
            assert!(request.children.len() <= 32);
            assert!(String::from_utf8_lossy(&body).contains("<ComposeRequest>"));
            let mut data = Vec::new();
            for each in request.all("Component") {
                data.extend(self.version(each.text_of("Name").unwrap(), each.text_of("Generation"), 404)?);
            }
            return Ok(self.put(key, &head.headers, data.into()));
        }
        let Some(source) = header(&head.headers, "x-goog-copy-source") else {
            return Ok(self.put(key, &head.headers, body));
        };
        let source = Name::from_path(&format!("/{source}"), None).unwrap();
        let generation = header(&head.headers, "x-goog-copy-source-if-generation-match");
        let data = self.version(source.key(), generation, 412)?;
        let stored = self.put(key, &head.headers, data);
        let etag = header(stored.headers(), "etag").unwrap();
        Ok(Element::new("CopyObjectResult").with_text("ETag", etag).into_response())
    }

    fn version(&self, key: &str, generation: Option<&str>, otherwise: u16) -> Result<Bytes, u16> {
        let (headers, data) = self.objects.get(key).ok_or(404u16)?;
        if header(headers, "x-goog-generation") != generation {
            return Err(otherwise);
        }
        Ok(data.clone())
    }

    fn put(&mut self, key: &str, asked: &HeaderMap, data: Bytes) -> Response {
        self.generation += 1;
        let mut stored = HeaderMap::new();
        stored.insert(
            "etag",
            format!("\"{}\"", hex::encode(Md5::digest(&data))).parse().unwrap(),
        );
        stored.insert("x-goog-generation", self.generation.into());
        let response = reply(200, stored.clone());
        stored.insert("last-modified", MODIFIED.0.parse().unwrap());
        stored.insert("expires", MODIFIED.0.parse().unwrap());
        if !asked.contains_key("cache-control") {
            stored.insert("cache-control", "private, max-age=0".parse().unwrap());
        }
        stored.insert("x-goog-stored-content-length", data.len().into());
        let is_kept = |name: &str| {
            ["x-goog-meta-", "content-", "cache-control"]
                .iter()
                .any(|start| name.starts_with(start))
        };
        stored.extend(
            asked
                .iter()
                .filter(|(name, _)| is_kept(name.as_str()))
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        self.objects.insert(key.to_owned(), (stored, data));
        response
    }

    /// Pages are short, so that the bridge has to follow tokens.
    fn list(&self, query: &Query) -> Response {
        let text = |name| query.get(name).unwrap_or_default();
        let keys: Vec<_> = self.objects.keys().map(String::as_str).collect();
        let after = text("start-after").max(text("continuation-token"));
        let entries = expected(&keys, text("prefix"), text("delimiter"), after);
        let limit = text("max-keys").parse::<usize>().unwrap().min(3);
        let mut result = Element::new("ListBucketResult");
        for entry in entries.iter().take(limit) {
            let is_group = !text("delimiter").is_empty() && entry[text("prefix").len()..].ends_with(text("delimiter"));
            result = result.with(match self.objects.get(entry).filter(|_| !is_group) {
                None => Element::new("CommonPrefixes").with_text("Prefix", entry),
                Some((headers, data)) => Element::new("Contents")
                    .with_text("Key", entry)
                    .with_text("LastModified", MODIFIED.1)
                    .with_text("ETag", header(headers, "etag").unwrap())
                    .with_text("Size", data.len()),
            });
        }
        if entries.len() > limit {
            result = result.with_text("NextContinuationToken", &entries[limit - 1]);
        }
        result.into_response()
    }
}
