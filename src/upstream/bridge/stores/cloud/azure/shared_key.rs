//! Signing with an account's key. object_store sorts the signed headers by their bytes, which Azure does not.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, SecondsFormat, Utc};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::s3::{Query, header};
use crate::upstream::bridge::stores::cloud::client::Call;

#[rustfmt::skip]
const STANDARD_HEADERS: [&str; 11] = [
    "content-encoding", "content-language", "content-length", "content-md5", "content-type", "date",
    "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range",
];
const TOKEN_LIFE: Duration = Duration::from_secs(3600);

pub struct SharedKey {
    account: String,
    mac: Hmac<Sha256>,
}

impl SharedKey {
    pub fn new(account: &str, key: &str) -> anyhow::Result<Self> {
        let key = BASE64_STANDARD
            .decode(key)
            .ok()
            .context("the account's key is not base64")?;
        Ok(Self {
            account: account.to_owned(),
            mac: Hmac::new_from_slice(&key)?,
        })
    }

    /// `url` has no query.
    pub fn authorization(&self, call: &Call, url: &str) -> String {
        let value = |name: &str| header(&call.headers, name).unwrap_or_default();
        let mut lines = vec![call.method.to_string()];
        for name in STANDARD_HEADERS {
            let is_empty_body = name == "content-length" && value(name) == "0";
            lines.push(if is_empty_body { "" } else { value(name) }.to_owned());
        }
        let mut own: Vec<_> = call.headers.keys().map(http::HeaderName::as_str).collect();
        own.retain(|name| name.starts_with("x-ms-"));
        own.sort_by_cached_key(|name| collation_key(name));
        lines.extend(own.iter().map(|name| format!("{name}:{}", value(name))));

        let path = url.splitn(4, '/').nth(3).unwrap_or_default();
        lines.push(format!("/{}/{path}", self.account));
        let mut parameters: Vec<_> = call
            .query
            .iter()
            .map(|(name, value)| (name.to_lowercase(), value))
            .collect();
        parameters.sort();
        lines.extend(parameters.iter().map(|(name, value)| format!("{name}:{value}")));
        format!("SharedKey {}:{}", self.account, self.sign(&lines.join("\n")))
    }

    /// A service SAS that lets its bearer read one blob.
    pub fn read_token(&self, container: &str, key: &str, version: &str) -> Query {
        let expiry = DateTime::<Utc>::from(SystemTime::now() + TOKEN_LIFE).to_rfc3339_opts(SecondsFormat::Secs, true);
        let resource = format!("/blob/{}/{container}/{key}", self.account);
        let fields = [
            "r", "", &expiry, &resource, "", "", "", version, "b", "", "", "", "", "", "", "",
        ];
        let signature = self.sign(&fields.join("\n"));
        let mut query = Query::default();
        for (name, value) in [
            ("sp", "r"),
            ("se", &expiry),
            ("sv", version),
            ("sr", "b"),
            ("sig", &signature),
        ] {
            query.set(name, value);
        }
        query
    }

    fn sign(&self, text: &str) -> String {
        BASE64_STANDARD.encode(self.mac.clone().chain_update(text).finalize().into_bytes())
    }
}

/// Azure passes over hyphens, and puts `_` before the digits.
fn collation_key(name: &str) -> String {
    name.replace('-', "").replace('_', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_underscore_sorts_before_a_digit() {
        let mut names = [
            "x-ms-version",
            "x-ms-meta-file2",
            "x-ms-meta-file_name",
            "x-ms-meta-file",
        ];
        names.sort_by_key(|name| collation_key(name));
        assert_eq!(
            names,
            [
                "x-ms-meta-file",
                "x-ms-meta-file_name",
                "x-ms-meta-file2",
                "x-ms-version"
            ]
        );
    }
}
