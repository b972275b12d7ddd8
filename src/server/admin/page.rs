//! The status page: one document, which loads nothing but `/api/stats` and `/api/explain`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::HeaderValue;
use http::header::CONTENT_SECURITY_POLICY;
use sha2::{Digest, Sha256};

use super::reply::reply;
use crate::s3::{Error, Response};

const DOCUMENT: &str = include_str!("page/status.html");
const STYLE: &str = include_str!("page/status.css");
const SCRIPT: &str = concat!(include_str!("page/status.js"), include_str!("page/charts.js"));

pub fn response() -> Result<Response, Error> {
    let hash = |text| BASE64_STANDARD.encode(Sha256::digest(text));
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
        hash(STYLE),
        hash(SCRIPT)
    );
    let policy = HeaderValue::try_from(policy).map_err(|error| Error::internal(error.to_string()))?;
    let document = DOCUMENT
        .replace("/* status.css */", STYLE)
        .replace("/* status.js */", SCRIPT);
    let mut response = reply("text/html; charset=utf-8", document);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, policy);
    Ok(response)
}
