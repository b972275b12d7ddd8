//! An object's description, to and from a cloud's headers.
//!
//! What the cloud has no place for is kept as metadata named `nearside_` and the S3 header's name in hex.

use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::Dialect;
use super::link::{Reply, unreadable};
use crate::s3::{CONTENT_HEADERS, ContentRange, Error, header};
use crate::upstream::Failure;
use crate::upstream::bridge::headers::{USER_METADATA, unsupported};
use crate::upstream::bridge::store::{Description, Object, Result, Summary, Written};

const ESCAPED: &str = "nearside_";
const PARTS: &str = "nearside_parts";
/// Both clouds allow 8 KiB of metadata in all. An object whose parts' sizes do not fit reads as one part.
const MAX_PARTS_TEXT: usize = 2 << 10;

/// Azure takes only identifiers as names.
fn is_kept_as_it_is(name: &str, needs_identifier: bool) -> bool {
    let is_identifier = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && name.starts_with(|first: char| !first.is_ascii_digit());
    !name.starts_with(ESCAPED) && (is_identifier || !needs_identifier)
}

pub fn headers<D: Dialect>(description: &Description) -> Result<HeaderMap> {
    if !description.tags.is_empty() {
        return Err(unsupported("tags").into());
    }
    let mut fields = Vec::new();
    for (name, value) in &description.headers {
        let user = name
            .strip_prefix(USER_METADATA)
            .filter(|name| is_kept_as_it_is(name, D::NAMES_ARE_IDENTIFIERS));
        let field = D::content_header(name).or_else(|| user.map(|name| [D::METADATA, name].concat()));
        fields.push((
            field.unwrap_or_else(|| [D::METADATA, ESCAPED, &hex::encode(name)].concat()),
            value.clone(),
        ));
    }
    let parts = serde_json::to_string(&description.parts).unwrap_or_default();
    if !description.parts.is_empty() && parts.len() <= MAX_PARTS_TEXT {
        fields.push(([D::METADATA, PARTS].concat(), parts));
    }
    let field = |(name, value): (String, String)| {
        let value = HeaderValue::try_from(value).ok().filter(|value| value.to_str().is_ok());
        let refusal = || Error::invalid_argument("This store keeps only ASCII in headers and metadata.").into();
        HeaderName::try_from(name).ok().zip(value).ok_or_else(refusal)
    };
    fields.into_iter().map(field).collect()
}

/// The bytes that a successful read holds.
pub fn span_of(reply: &Reply) -> Option<ContentRange> {
    match header(&reply.headers, CONTENT_RANGE) {
        Some(text) => ContentRange::parse(text),
        None => {
            let length = header(&reply.headers, CONTENT_LENGTH);
            let size = length
                .or(header(&reply.headers, "x-goog-stored-content-length"))?
                .parse()
                .ok()?;
            Some(ContentRange { span: 0..size, size })
        }
    }
}

pub fn read<D: Dialect>(reply: &Reply) -> Result<Object> {
    let mut description = Description::default();
    for (name, value) in &reply.headers {
        let value = String::from_utf8_lossy(value.as_bytes()).into_owned();
        let name = match name.as_str().strip_prefix(D::METADATA) {
            Some(PARTS) => {
                description.parts = serde_json::from_str(&value).unwrap_or_default();
                continue;
            }
            Some(name) => unescape(name).unwrap_or_else(|| [USER_METADATA, name].concat()),
            None if D::content_header(name.as_str()).is_some() => name.to_string(),
            None => continue,
        };
        description.headers.insert(name, value);
    }
    let Written { etag, modified } = written(reply).map_err(|_| unreadable())?;
    let (modified, found) = modified.zip(span_of(reply)).ok_or_else(unreadable)?;
    // Another program may have carried the metadata over to other bytes.
    let sizes = description
        .parts
        .iter()
        .map(|(size, count)| size.saturating_mul((*count).into()));
    if sizes.fold(0, u64::saturating_add) != found.size {
        description.parts.clear();
    }
    Ok(Object {
        summary: Summary {
            etag,
            size: found.size,
            modified,
        },
        description,
    })
}

fn unescape(name: &str) -> Option<String> {
    let name = String::from_utf8(hex::decode(name.strip_prefix(ESCAPED)?).ok()?).ok()?;
    (name.starts_with(USER_METADATA) || CONTENT_HEADERS.contains(&name.as_str())).then_some(name)
}

pub fn written(reply: &Reply) -> Result<Written> {
    let etag = header(&reply.headers, ETAG).ok_or_else(|| Failure::unknown_outcome(unreadable()))?;
    let modified = header(&reply.headers, LAST_MODIFIED).and_then(|date| httpdate::parse_http_date(date).ok());
    Ok(Written {
        etag: etag.trim_matches('"').to_owned(),
        modified,
    })
}
