//! The spelling of the bridge's answers.

use std::time::{SystemTime, UNIX_EPOCH};

use chrono::{DateTime, SecondsFormat};
use http::{HeaderName, HeaderValue, StatusCode};

use crate::s3::{Body, Response};

/// The first second of the year 10000, which HTTP dates cannot spell.
const END_OF_TIME: u64 = 253_402_300_800;

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::Empty);
    *response.status_mut() = status;
    response
}

/// Leaves out a stored header that has been edited into something that HTTP cannot carry.
pub fn set(response: &mut Response, name: &str, value: impl ToString) {
    if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value.to_string())) {
        response.headers_mut().insert(name, value);
    }
}

pub fn quoted(etag: &str) -> String {
    format!("\"{etag}\"")
}

/// A file's time can be anything at all.
fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
        .min(END_OF_TIME - 1)
}

pub fn whole_seconds(time: SystemTime) -> SystemTime {
    UNIX_EPOCH + std::time::Duration::from_secs(seconds(time))
}

pub fn http_date(time: SystemTime) -> String {
    httpdate::fmt_http_date(whole_seconds(time))
}

pub fn xml_date(time: SystemTime) -> String {
    DateTime::from_timestamp(seconds(time) as i64, 0)
        .unwrap_or_default()
        .to_rfc3339_opts(SecondsFormat::Millis, true)
}
