//! What a request asks of a store, and what of that no bridged store can do.

use http::header::{IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body_util::BodyExt;

use super::tagging;
use crate::s3::copy::check_size;
use crate::s3::{Body, CONTENT_HEADERS, Error, Name, Query, Request, header};
use crate::upstream::bridge::errors::{Result, invalid_key, unsupported};
use crate::upstream::bridge::metadata::{Checksum, Metadata, USER_METADATA};
use crate::upstream::bridge::object::{Condition, NewObject, is_internal};
use crate::upstream::bridge::page::Page;
use crate::upstream::bridge::store::Store;
use crate::upstream::bridge::{body, checksum};

/// What S3 calls the only version of an object in a bucket without versioning.
pub const NULL_VERSION: &str = "null";
/// S3's limits.
pub const MAX_PARTS: usize = 10_000;
const MAX_USER_METADATA: usize = 2 << 10;
const MAX_HEADERS: usize = 8 << 10;
/// The canned ACLs that grant nothing to anyone but the owner.
const PRIVATE_ACLS: [&str; 3] = ["private", "bucket-owner-read", "bucket-owner-full-control"];

/// Refuses what would otherwise be silently ignored.
pub fn check_supported(request: &Request, store: &dyn Store) -> Result<(), Error> {
    if let Some(name) = request.store_specific_header() {
        return Err(unsupported(format_args!("the header {name}")));
    }
    // Like S3, reads ignore an application's own parameters. On a write, one might be another store's condition.
    if let Some(parameter) = request.unfamiliar_parameter()
        && !request.is_read()
    {
        return Err(unsupported(format_args!("the parameter {parameter:?}")));
    }
    check_version(request.query.get("versionId"))?;
    let trailer = request.payload.trailer.iter().map(|name| (name, ""));
    let headers = request.headers.iter();
    let headers = headers.map(|(name, value)| (name, value.to_str().unwrap_or_default()));
    for (name, value) in headers.chain(trailer) {
        if name == "x-amz-server-side-encryption" && value == "AES256" && store.is_encrypted() {
            continue;
        }
        if let Some(feature) = missing_feature(name, value) {
            return Err(unsupported(format_args!("{feature} ({name})")));
        }
    }
    Ok(())
}

fn missing_feature(name: &HeaderName, value: &str) -> Option<&'static str> {
    let is_unknown = |algorithm: &str| checksum::hasher(algorithm).is_err();
    let name = name.as_str().strip_prefix("x-amz-")?;
    Some(match name {
        "acl" if !PRIVATE_ACLS.contains(&value) => "access control lists",
        "storage-class" if value != "STANDARD" => "storage classes",
        "bucket-object-lock-enabled" if value.eq_ignore_ascii_case("true") => "object locks",
        "website-redirect-location" => "website redirects",
        "write-offset-bytes" => "appending",
        "expected-bucket-owner" | "source-expected-bucket-owner" => "bucket owners",
        "checksum-algorithm" | "sdk-checksum-algorithm" if is_unknown(value) => "this checksum",
        "checksum-algorithm" | "checksum-mode" | "checksum-type" => return None,
        "server-side-encryption-bucket-key-enabled" => return None,
        _ if name.strip_prefix("checksum-").is_some_and(is_unknown) => "this checksum",
        _ if name.starts_with("grant-") => "access control lists",
        _ if name.starts_with("object-lock-") => "object locks",
        _ if name.starts_with("if-match-") => "this condition",
        _ if name.starts_with("server-side-encryption") => "S3's encryption",
        _ if name.starts_with("copy-source-server-side-encryption") => "S3's encryption",
        _ => return None,
    })
}

pub fn check_version(version: Option<&str>) -> Result<(), Error> {
    match version {
        None | Some(NULL_VERSION) => Ok(()),
        Some(_) => Err(unsupported("object versions")),
    }
}

fn check_not_reserved(key: &str) -> Result<(), Error> {
    if key.is_empty() {
        return Err(invalid_key("it is empty"));
    }
    if is_internal(key) {
        return Err(invalid_key(
            "the name .nearside is reserved for the proxy's own records",
        ));
    }
    Ok(())
}

/// For a key that a client wants to create.
pub fn check_new_key(store: &dyn Store, key: &str) -> Result<(), Error> {
    check_not_reserved(key)?;
    store.check_key(key)
}

/// For a key that a client takes to exist. One that cannot be written is absent, unless another program wrote it.
pub async fn check_existing_key(store: &dyn Store, name: &Name) -> Result<()> {
    check_not_reserved(name.key())?;
    let Err(unreachable) = store.check_key(name.key()) else {
        return Ok(());
    };
    let first = Page {
        limit: 1,
        ..Page::of(name.key(), "")
    };
    let page = store.list(name.bucket(), first).await?;
    let exists = page.entries.first().is_some_and(|(key, _)| key == name.key());
    Err(if exists { unreachable } else { Error::no_such_key() }.into())
}

fn values<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Vec<&'a [u8]> {
    headers.get_all(name).iter().map(HeaderValue::as_bytes).collect()
}

/// The condition of a write.
pub fn condition(headers: &HeaderMap) -> Result<Condition, Error> {
    let refusal = || unsupported("a write's condition other than `If-None-Match: *` or `If-Match` with one ETag");
    if headers.contains_key(IF_UNMODIFIED_SINCE) {
        return Err(refusal());
    }
    match (&values(headers, &IF_MATCH)[..], &values(headers, &IF_NONE_MATCH)[..]) {
        ([], []) => Ok(Condition::Always),
        ([], [b"*"]) => Ok(Condition::Absent),
        ([etag], []) if !etag.contains(&b',') => Ok(matching(&String::from_utf8_lossy(etag))),
        _ => Err(refusal()),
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
pub fn metadata(headers: &HeaderMap) -> Result<Metadata, Error> {
    let mut metadata = Metadata {
        tags: tagging::of_header(headers)?,
        ..Metadata::default()
    };
    let mut user_size = 0;
    let mut total_size = 0;
    for name in headers.keys() {
        let user_name = name.as_str().strip_prefix(USER_METADATA);
        if user_name.is_none() && !CONTENT_HEADERS.contains(&name.as_str()) {
            continue;
        }
        let value = String::from_utf8(values(headers, name).join(&b','))
            .map_err(|_| Error::invalid_argument(format!("{name} is not UTF-8.")))?;
        if let Some(user_name) = user_name {
            user_size += user_name.len() + value.len();
        } else if value.is_empty() {
            continue;
        }
        total_size += name.as_str().len() + value.len();
        metadata.headers.insert(name.to_string(), value);
    }
    if user_size > MAX_USER_METADATA || total_size > MAX_HEADERS {
        let message = "User metadata takes 2 KiB at most, and all headers 8 KiB.";
        return Err(Error::bad_request("MetadataTooLarge", message));
    }
    Ok(metadata)
}

/// The algorithm of a checksum that the store is to compute.
pub fn checksum_algorithm(headers: &HeaderMap) -> Option<String> {
    header(headers, "x-amz-checksum-algorithm").map(str::to_ascii_lowercase)
}

/// The data of a PUT, with its size and the checksum that the body is verified against.
pub fn upload(request: &mut Request) -> Result<(NewObject, Body), Error> {
    let Some(size) = request.payload.length else {
        let message = "An upload needs a length.";
        return Err(Error::new(StatusCode::LENGTH_REQUIRED, "MissingContentLength", message));
    };
    let new = NewObject::of_size(check_size(size)?);
    if let Some(checksum) = Checksum::in_headers(&request.headers) {
        new.checksum.get_or_init(|| checksum);
    }
    let pending = new.checksum.clone();
    let data = std::mem::take(&mut request.payload.body).inspect_frame(move |frame| {
        if let Some(checksum) = frame.trailers_ref().and_then(Checksum::in_headers) {
            pending.get_or_init(|| checksum);
        }
    });
    Ok((new, body::exactly(size, Body::new(data))))
}

pub fn number(query: &Query, name: &str) -> Result<Option<usize>, Error> {
    parse_number(name, query.get(name))
}

pub fn parse_number(name: &str, text: Option<&str>) -> Result<Option<usize>, Error> {
    let number = text.filter(|text| !text.is_empty()).map(str::parse).transpose();
    number.map_err(|_| Error::invalid_argument(format!("{name} is not a whole number.")))
}

pub fn part_number(query: &Query) -> Result<Option<usize>, Error> {
    match number(query, "partNumber")? {
        Some(number) if !(1..=MAX_PARTS).contains(&number) => {
            Err(Error::invalid_argument("partNumber is between 1 and 10,000."))
        }
        number => Ok(number),
    }
}
