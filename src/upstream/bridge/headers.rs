//! What a request's headers ask of a store, and what of that no bridged store can do.

use http::header::{IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE};
use http::{HeaderMap, HeaderValue};

use super::store::{Condition, Description};
use super::tagging;
use crate::s3::{CONTENT_HEADERS, Error, Query, Request};

pub const USER_METADATA: &str = "x-amz-meta-";
/// S3's limits.
const MAX_USER_METADATA: usize = 2 << 10;
const MAX_HEADERS: usize = 8 << 10;
/// Those that are verified as a body comes in.
pub const CHECKSUMS: [&str; 6] = ["crc32", "crc32c", "crc64nvme", "md5", "sha1", "sha256"];

pub fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::not_implemented(format!(
        "This bucket is not in an S3 store, and has no support for {what}."
    ))
}

/// Refuses what would otherwise be silently ignored.
pub fn check_supported(request: &Request) -> Result<(), Error> {
    if let Some(parameter) = request.unfamiliar_parameter() {
        return Err(unsupported(format_args!("the parameter {parameter:?}")));
    }
    check_version(request.query.get("versionId"))?;
    let trailer = request.payload.trailer.iter().map(|name| (name.as_str(), ""));
    let headers = request
        .headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.to_str().unwrap_or_default()));
    for (name, value) in headers.chain(trailer) {
        if let Some(feature) = name
            .strip_prefix("x-amz-")
            .and_then(|name| missing_feature(name, value))
        {
            return Err(unsupported(format_args!("{feature} ({name})")));
        }
    }
    Ok(())
}

fn missing_feature(name: &str, value: &str) -> Option<&'static str> {
    let is_verified = |algorithm: &str| CHECKSUMS.iter().any(|each| each.eq_ignore_ascii_case(algorithm));
    match name {
        "acl" if !["private", "bucket-owner-full-control"].contains(&value) => Some("access control lists"),
        "storage-class" if value != "STANDARD" => Some("storage classes"),
        "bucket-object-lock-enabled" if value.eq_ignore_ascii_case("true") => Some("object locks"),
        "website-redirect-location" => Some("website redirects"),
        "write-offset-bytes" => Some("appending"),
        "expected-bucket-owner" | "source-expected-bucket-owner" => Some("bucket owners"),
        "checksum-mode" | "checksum-type" => None,
        "checksum-algorithm" | "sdk-checksum-algorithm" => (!is_verified(value)).then_some("this checksum"),
        _ if name.strip_prefix("checksum-").is_some_and(|name| !is_verified(name)) => Some("this checksum"),
        _ if name.starts_with("grant-") => Some("access control lists"),
        _ if name.starts_with("object-lock-") => Some("object locks"),
        _ if name.starts_with("if-match-") => Some("this condition"),
        _ if name
            .trim_start_matches("copy-source-")
            .starts_with("server-side-encryption") =>
        {
            Some("S3's encryption")
        }
        _ => None,
    }
}

/// `null` is what S3 calls the only version of an object in a bucket without versioning.
pub fn check_version(version: Option<&str>) -> Result<(), Error> {
    version
        .filter(|version| *version != "null")
        .map_or(Ok(()), |_| Err(unsupported("object versions")))
}

/// The condition of a write.
pub fn condition(headers: &HeaderMap) -> Result<Condition, Error> {
    let values = |name| {
        headers
            .get_all(name)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect::<Vec<_>>()
    };
    match (
        &values(IF_MATCH)[..],
        &values(IF_NONE_MATCH)[..],
        headers.contains_key(IF_UNMODIFIED_SINCE),
    ) {
        ([], [], false) => Ok(Condition::Always),
        ([], [b"*"], false) => Ok(Condition::Absent),
        ([etag], [], false) if !etag.contains(&b',') => Ok(matching(&String::from_utf8_lossy(etag))),
        _ => Err(unsupported(
            "a write's condition other than `If-None-Match: *` or `If-Match` with one ETag",
        )),
    }
}

pub fn matching(etag: &str) -> Condition {
    if etag == "*" {
        Condition::Present
    } else {
        Condition::Matches(etag.trim_matches('"').to_owned())
    }
}

/// What a write asks to be kept with the object.
pub fn description(headers: &HeaderMap) -> Result<Description, Error> {
    let mut description = Description {
        tags: tagging::of_header(headers)?,
        ..Description::default()
    };
    for name in headers.keys().map(|name| name.as_str()) {
        if !CONTENT_HEADERS.contains(&name) && !name.starts_with(USER_METADATA) {
            continue;
        }
        let values = headers
            .get_all(name)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect::<Vec<_>>()
            .join(&b',');
        let value = String::from_utf8(values).map_err(|_| Error::invalid_argument(format!("{name} is not UTF-8.")))?;
        if !value.is_empty() || name.starts_with(USER_METADATA) {
            description.headers.insert(name.to_owned(), value);
        }
    }
    let all = || description.headers.iter();
    let user: usize = all()
        .filter_map(|(name, value)| Some(name.strip_prefix(USER_METADATA)?.len() + value.len()))
        .sum();
    if user > MAX_USER_METADATA || all().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_HEADERS {
        return Err(Error::bad_request(
            "MetadataTooLarge",
            "User metadata takes 2 KiB at most, and all headers 8 KiB.",
        ));
    }
    Ok(description)
}

/// The checksums among `headers`, which S3 repeats in its answer.
pub fn checksums(headers: &HeaderMap) -> HeaderMap {
    let is_checksum = |name: &str| {
        name.strip_prefix("x-amz-checksum-")
            .is_some_and(|name| CHECKSUMS.contains(&name))
    };
    let found = headers.iter().filter(|(name, _)| is_checksum(name.as_str()));
    found.map(|(name, value)| (name.clone(), value.clone())).collect()
}

pub fn number(query: &Query, name: &str) -> Result<Option<usize>, Error> {
    let parse = |text: &str| {
        text.parse()
            .map_err(|_| Error::invalid_argument(format!("{name} is not a whole number.")))
    };
    query.get(name).filter(|text| !text.is_empty()).map(parse).transpose()
}
