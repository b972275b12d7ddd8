//! What an upstream's answer says about an object.

use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, LAST_MODIFIED};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::{ContentRange, header};

/// What an upload may say about its object, besides `x-amz-*`.
pub const CONTENT_HEADERS: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];

/// Tells one object's bytes from any others that have stood under its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// Without its quotes, which listings and headers spell differently.
    pub etag: Box<str>,
    pub size: u64,
}

impl Version {
    /// `None` for a weak or empty tag, which does not identify bytes.
    pub fn new(etag: &str, size: u64) -> Option<Self> {
        let bare = etag.trim_matches('"');
        (!bare.is_empty() && !etag.starts_with("W/")).then(|| Self {
            etag: bare.into(),
            size,
        })
    }

    /// The version of a 200 or 206, and the span of it that the body holds.
    pub fn of_reply(status: StatusCode, headers: &HeaderMap) -> Option<(Self, std::ops::Range<u64>)> {
        let length = header(headers, CONTENT_LENGTH).and_then(|text| text.parse::<u64>().ok());
        let ContentRange { span, size } = match (status, header(headers, CONTENT_RANGE)) {
            (StatusCode::OK | StatusCode::PARTIAL_CONTENT, Some(text)) => ContentRange::parse(text)?,
            (StatusCode::OK, None) => ContentRange {
                span: 0..length?,
                size: length?,
            },
            _ => return None,
        };
        let is_consistent = length.is_none_or(|length| length == span.end - span.start);
        Version::new(header(headers, ETAG)?, size)
            .filter(|_| is_consistent)
            .map(|version| (version, span))
    }
}

/// A version, and the headers that describe the object whichever part of it is read.
#[derive(Debug)]
pub struct Head {
    pub version: Version,
    pub modified: Option<SystemTime>,
    /// The answer came in a later second than `modified`, so any further write would move that date.
    pub is_settled: bool,
    headers: Box<[(HeaderName, HeaderValue)]>,
}

impl Head {
    /// `None` if the object must not be kept, or if a HEAD of it succeeds while a GET may not.
    pub fn new(version: Version, reply: &HeaderMap) -> Option<Self> {
        let is_archived = reply.contains_key("x-amz-archive-status")
            || matches!(header(reply, "x-amz-storage-class"), Some("GLACIER" | "DEEP_ARCHIVE"));
        if is_archived || !may_store(reply) {
            return None;
        }
        let date = |name| httpdate::parse_http_date(header(reply, name)?).ok();
        let modified = date(LAST_MODIFIED);
        let is_settled = modified.is_some_and(|modified| modified < date(DATE).unwrap_or_else(SystemTime::now));
        Some(Self {
            version,
            modified,
            is_settled,
            headers: copy_descriptions(reply),
        })
    }

    pub fn headers(&self) -> &[(HeaderName, HeaderValue)] {
        &self.headers
    }

    pub fn get(&self, name: &HeaderName) -> Option<&HeaderValue> {
        self.headers
            .iter()
            .find(|(each, _)| each == name)
            .map(|(_, value)| value)
    }

    /// Whether a 304 leaves this head standing: the same bytes may have been written again with other metadata.
    pub fn agrees_with(&self, not_modified: &HeaderMap) -> bool {
        let is_same = |name| {
            not_modified
                .get(&name)
                .is_none_or(|value| self.get(&name) == Some(value))
        };
        not_modified.contains_key(LAST_MODIFIED)
            && [LAST_MODIFIED, ETAG, HeaderName::from_static("x-amz-version-id")]
                .into_iter()
                .all(is_same)
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| 80 + name.as_str().len() + value.len());
        size_of::<Self>() + 64 + self.version.etag.len() + headers.sum::<usize>()
    }
}

/// Whether an object with these headers may be kept.
pub fn may_store(headers: &HeaderMap) -> bool {
    let forbids = |value: &HeaderValue| {
        let mut directives = value.as_bytes().split(|byte| *byte == b',');
        directives.any(|directive| directive.trim_ascii().eq_ignore_ascii_case(b"no-store"))
    };
    !headers.get_all(CACHE_CONTROL).iter().any(forbids)
}

/// Checksums are left out: one of the whole object would be wrong on a part.
fn describes_object(name: &HeaderName) -> bool {
    match name.as_str() {
        "etag" | "last-modified" => true,
        name if CONTENT_HEADERS.contains(&name) => true,
        "x-amz-request-id" | "x-amz-id-2" | "x-amz-mp-parts-count" | "x-amz-bucket-region" => false,
        name => name.starts_with("x-amz-") && !name.starts_with("x-amz-checksum-"),
    }
}

/// The values of a reply are slices of its connection's buffer, which must not stay alive for them.
fn copy_descriptions(reply: &HeaderMap) -> Box<[(HeaderName, HeaderValue)]> {
    let kept = || reply.iter().filter(|(name, _)| describes_object(name));
    let mut values = Bytes::from(kept().map(|(_, value)| value.as_bytes()).collect::<Vec<_>>().concat());
    kept()
        .filter_map(|(name, value)| {
            Some((
                name.clone(),
                HeaderValue::from_maybe_shared(values.split_to(value.len())).ok()?,
            ))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &'static str)]) -> HeaderMap {
        pairs
            .iter()
            .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)))
            .collect()
    }

    #[test]
    fn a_reply_must_identify_its_bytes() {
        let span =
            |status, pairs| Version::of_reply(status, &headers(pairs)).map(|(version, span)| (version.size, span));
        let part = StatusCode::PARTIAL_CONTENT;
        assert_eq!(
            span(StatusCode::OK, &[("etag", "\"a\""), ("content-length", "5")]),
            Some((5, 0..5))
        );
        assert_eq!(
            span(part, &[("etag", "a"), ("content-range", "bytes 1-2/9")]),
            Some((9, 1..3))
        );
        assert_eq!(
            span(
                part,
                &[("etag", "a"), ("content-range", "bytes 1-2/9"), ("content-length", "9")]
            ),
            None
        );
        assert_eq!(span(part, &[("etag", "a"), ("content-length", "5")]), None);
        assert_eq!(
            span(StatusCode::OK, &[("etag", "W/\"a\""), ("content-length", "5")]),
            None
        );
    }

    #[test]
    fn only_what_describes_the_object_is_kept() {
        let head = |pairs| Head::new(Version::new("a", 1).unwrap(), &headers(pairs));
        let kept = head(&[
            ("x-amz-meta-a", "1"),
            ("x-amz-checksum-crc32", "AA"),
            ("set-cookie", "b"),
            ("etag", "a"),
        ]);
        let kept: HeaderMap = kept.unwrap().headers().iter().cloned().collect();
        assert_eq!(kept, headers(&[("x-amz-meta-a", "1"), ("etag", "a")]));
        assert!(head(&[("cache-control", "private, No-Store")]).is_none());
    }
}
