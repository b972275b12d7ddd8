//! Signs the requests of tests with AWS's own library, so that the verifier is checked against other code.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    self, PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SignatureLocation, SigningSettings,
    UriPathNormalizationMode,
};
use aws_sigv4::sign::v4;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName};

/// From `METHOD TARGET`, then one `NAME: VALUE` a line. `host` is `localhost` unless given.
pub fn head(text: &str) -> Parts {
    let mut lines = text.lines();
    let (method, target) = lines.next().unwrap().split_once(' ').unwrap();
    let mut head = http::Request::builder()
        .method(method)
        .uri(target)
        .body(())
        .unwrap()
        .into_parts()
        .0;
    for (name, value) in lines.map(|line| line.split_once(": ").unwrap()) {
        head.headers
            .append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
    }
    head.headers.entry("host").or_insert("localhost".parse().unwrap());
    head
}

#[derive(Clone, Copy)]
pub struct Signer<'a> {
    pub id: &'a str,
    pub secret: &'a str,
    pub region: &'a str,
    pub time: SystemTime,
    pub payload: &'a str,
    /// Presigns, for this many seconds.
    pub expires: Option<u64>,
}

impl<'a> Signer<'a> {
    pub fn new(id: &'a str) -> Self {
        Self {
            id,
            secret: "secret",
            region: "auto",
            time: SystemTime::now(),
            payload: "UNSIGNED-PAYLOAD",
            expires: None,
        }
    }

    pub fn sign(self, text: &str) -> Parts {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        if let Some(seconds) = self.expires {
            settings.signature_location = SignatureLocation::QueryParams;
            settings.expires_in = Some(Duration::from_secs(seconds));
        }
        let mut request = http::Request::from_parts(head(text), ());
        let headers = request
            .headers()
            .iter()
            .map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
        let body = SignableBody::Precomputed(self.payload.to_owned());
        let signable = SignableRequest::new(request.method().as_str(), request.uri().to_string(), headers, body);
        let signed = self.with(settings, |params| {
            http_request::sign(signable.unwrap(), &params.into()).unwrap()
        });
        signed.into_parts().0.apply_to_request_http1x(&mut request);
        request.into_parts().0
    }

    /// The aws-chunked body that follows a head from [`Self::sign`].
    pub fn sign_chunks(self, head: &Parts, chunks: &[&str], trailer: Option<(&'static str, &str)>) -> String {
        let mut signature = head.headers["authorization"]
            .to_str()
            .unwrap()
            .rsplit('=')
            .next()
            .unwrap()
            .to_owned();
        let mut body = String::new();
        for chunk in chunks.iter().chain(&[""]) {
            let data = Bytes::from(chunk.to_string());
            signature = self.with((), |params| {
                v4::sign_chunk(&data, &signature, &params).unwrap().into_parts().1
            });
            let end = if chunk.is_empty() { "" } else { "\r\n" };
            body += &format!("{:x};chunk-signature={signature}\r\n{chunk}{end}", chunk.len());
        }
        if let Some((name, value)) = trailer {
            let trailers = HeaderMap::from_iter([(HeaderName::from_static(name), value.parse().unwrap())]);
            let trailers = trailers.try_into().unwrap();
            let signed = self.with((), |params| v4::sign_trailer(&trailers, &signature, &params).unwrap());
            body += &format!("{name}:{value}\r\nx-amz-trailer-signature:{}\r\n", signed.signature());
        }
        body + "\r\n"
    }

    fn with<S: Default, T>(self, settings: S, sign: impl FnOnce(v4::SigningParams<'_, S>) -> T) -> T {
        let identity = Credentials::new(self.id, self.secret, None, None, "test").into();
        let params = v4::SigningParams::builder()
            .identity(&identity)
            .region(self.region)
            .name("s3")
            .time(self.time);
        sign(params.settings(settings).build().unwrap())
    }
}
