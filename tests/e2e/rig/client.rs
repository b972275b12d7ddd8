//! A client that sends what it is told to, on a new connection each time.

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::sigv4::{Signer, sha256};
use super::text;

type Headers<'a> = &'a [(&'static str, &'a str)];

#[derive(Clone, Copy)]
pub struct Client {
    pub port: u16,
    /// Id and secret.
    pub key: (&'static str, &'static str),
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        text(&self.headers, name)
    }

    pub fn field(&self, tag: &str) -> &str {
        let document = std::str::from_utf8(&self.body).unwrap_or_default();
        document
            .split_once(&format!("<{tag}>"))
            .and_then(|(_, rest)| rest.split('<').next())
            .unwrap_or_default()
    }
}

impl Client {
    pub async fn get(&self, target: &str) -> Reply {
        self.ask("GET", target, &[]).await
    }

    pub async fn put(&self, target: &str, data: &[u8]) -> Reply {
        self.send("PUT", target, &[], data).await
    }

    pub async fn ask(&self, method: &str, target: &str, headers: Headers<'_>) -> Reply {
        self.send(method, target, headers, b"").await
    }

    pub async fn send(&self, method: &str, target: &str, headers: Headers<'_>, data: &[u8]) -> Reply {
        self.exchange(self.sign(method, target, headers, &sha256(data)), data.to_vec())
            .await
    }

    /// The upload of current SDKs over TLS.
    pub async fn put_with_trailer(&self, target: &str, data: &[u8], crc32: &str) -> Reply {
        let mut body = Vec::new();
        for chunk in data.chunks(50_000) {
            body.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        body.extend(format!("0\r\nx-amz-checksum-crc32:{crc32}\r\n\r\n").bytes());
        let headers = [
            ("content-encoding", "aws-chunked,gzip"),
            ("x-amz-decoded-content-length", &data.len().to_string()),
            ("x-amz-trailer", "x-amz-checksum-crc32"),
        ];
        self.exchange(
            self.sign("PUT", target, &headers, "STREAMING-UNSIGNED-PAYLOAD-TRAILER"),
            body,
        )
        .await
    }

    /// The upload of Java and Go clients over plain HTTP.
    pub async fn put_signed_chunks(&self, target: &str, data: &[u8]) -> Reply {
        let headers = [
            ("content-encoding", "aws-chunked"),
            ("x-amz-decoded-content-length", &data.len().to_string()),
        ];
        let request = self.sign("PUT", target, &headers, "STREAMING-AWS4-HMAC-SHA256-PAYLOAD");
        let signer = self.signer(text(request.headers(), "x-amz-date"));
        let mut signature = text(request.headers(), "authorization")
            .rsplit('=')
            .next()
            .unwrap()
            .to_owned();
        let mut body = Vec::new();
        for chunk in data.chunks(50_000).chain([&b""[..]]) {
            signature = signer.chunk(&signature, chunk);
            body.extend(
                [
                    format!("{:x};chunk-signature={signature}\r\n", chunk.len()).as_bytes(),
                    chunk,
                    b"\r\n",
                ]
                .concat(),
            );
        }
        self.exchange(request, body).await
    }

    fn signer<'a>(&self, time: &'a str) -> Signer<'a> {
        Signer {
            secret: self.key.1,
            region: "clients-region",
            time,
        }
    }

    fn sign(&self, method: &str, target: &str, headers: Headers<'_>, hash: &str) -> Request<()> {
        let time = chrono::Utc::now().format("%Y%m%dT%H%M%SZ").to_string();
        let mut request = Request::builder().method(method).uri(target).body(()).unwrap();
        let own = [
            ("host", "127.0.0.1"),
            ("x-amz-date", &time),
            ("x-amz-content-sha256", hash),
        ];
        for (name, value) in own.iter().chain(headers) {
            request
                .headers_mut()
                .insert(*name, value.as_bytes().try_into().unwrap());
        }
        let mut names: Vec<_> = request.headers().keys().map(|name| name.as_str()).collect();
        names.sort();
        let (names, signer) = (names.join(";"), self.signer(&time));
        let signature = signer.request(method, request.uri(), request.headers(), &names);
        let credential = format!("{}/{}", self.key.0, signer.scope());
        let value = format!("AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={names}, Signature={signature}");
        request.headers_mut().insert("authorization", value.parse().unwrap());
        request
    }

    async fn exchange(&self, mut request: Request<()>, body: Vec<u8>) -> Reply {
        if request.method() == "PUT" {
            request.headers_mut().insert("content-length", body.len().into());
        }
        let stream = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
            .await
            .unwrap();
        tokio::spawn(connection);
        let response = sender
            .send_request(request.map(|()| Full::new(Bytes::from(body))))
            .await
            .unwrap();
        let (head, body) = response.into_parts();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.collect().await.unwrap().to_bytes(),
        }
    }
}
