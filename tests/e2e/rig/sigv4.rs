//! SigV4 for S3, written out from its specification.

use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use percent_encoding::percent_decode_str;
use sha2::{Digest, Sha256};

use super::text;

pub fn sha256(data: &[u8]) -> String {
    hex::encode(Sha256::digest(data))
}

pub fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap().into_owned()
}

fn respell(text: &str, also_plain: &[u8]) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || also_plain.contains(&byte);
    decode(text)
        .bytes()
        .map(|byte| {
            if is_plain(byte) {
                char::from(byte).into()
            } else {
                format!("%{byte:02X}")
            }
        })
        .collect()
}

pub struct Signer<'a> {
    pub secret: &'a str,
    pub region: &'a str,
    pub time: &'a str,
}

impl Signer<'_> {
    pub fn scope(&self) -> String {
        format!("{}/{}/s3/aws4_request", &self.time[..8], self.region)
    }

    /// `names` are the signed headers', sorted and joined by `;`.
    pub fn request(&self, method: &str, uri: &http::Uri, headers: &HeaderMap, names: &str) -> String {
        let pairs = uri.query().unwrap_or_default().split_terminator('&');
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let mut pairs: Vec<_> = pairs
            .map(|(name, value)| [respell(name, b""), respell(value, b"")])
            .collect();
        pairs.sort();
        let query = pairs.iter().map(|pair| pair.join("=")).collect::<Vec<_>>().join("&");
        let line = |name| {
            format!(
                "{name}:{}\n",
                text(headers, name).split_whitespace().collect::<Vec<_>>().join(" ")
            )
        };
        let lines: String = names.split(';').map(line).collect();
        let canonical = [
            method,
            &respell(uri.path(), b"/"),
            &query,
            &lines,
            names,
            text(headers, "x-amz-content-sha256"),
        ];
        self.sign("AWS4-HMAC-SHA256", &sha256(canonical.join("\n").as_bytes()))
    }

    pub fn chunk(&self, previous: &str, data: &[u8]) -> String {
        self.sign(
            "AWS4-HMAC-SHA256-PAYLOAD",
            &[previous, &sha256(b""), &sha256(data)].join("\n"),
        )
    }

    fn sign(&self, algorithm: &str, rest: &str) -> String {
        let mac = |key: Vec<u8>, data: &str| {
            Hmac::<Sha256>::new_from_slice(&key)
                .unwrap()
                .chain_update(data)
                .finalize()
                .into_bytes()
                .to_vec()
        };
        let key = self
            .scope()
            .split('/')
            .fold(format!("AWS4{}", self.secret).into_bytes(), mac);
        hex::encode(mac(key, &[algorithm, self.time, &self.scope(), rest].join("\n")))
    }
}
