//! ListObjects in both versions, and ListObjectVersions.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::reply;
use super::request::{self, NULL_VERSION};
use crate::s3::xml::Element;
use crate::s3::{Error, Operation, Query, Request, Response, encode_path};
use crate::upstream::bridge::errors::Result;
use crate::upstream::bridge::page::{MAX_ENTRIES, Page};
use crate::upstream::bridge::store::Store;

/// How a listing spells keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Plain,
    Url,
}

impl Encoding {
    pub fn of(query: &Query) -> Result<Self, Error> {
        match query.get("encoding-type") {
            None | Some("") => Ok(Self::Plain),
            Some("url") => Ok(Self::Url),
            Some(_) => Err(Error::invalid_argument("The only encoding-type is url.")),
        }
    }

    pub fn encode(self, key: &str) -> String {
        match self {
            Self::Plain => key.to_owned(),
            Self::Url => encode_path(key).to_string(),
        }
    }

    /// The start of a listing's document, which repeats what was asked.
    pub fn heading(self, root: Element, page: &Page) -> Element {
        let mut root = root.with_text("Prefix", self.encode(&page.prefix));
        if !page.delimiter.is_empty() {
            root = root.with_text("Delimiter", self.encode(&page.delimiter));
        }
        if self == Self::Url {
            root = root.with_text("EncodingType", "url");
        }
        root
    }

    pub fn common_prefix(self, prefix: &str) -> Element {
        Element::new("CommonPrefixes").with_text("Prefix", self.encode(prefix))
    }
}

/// An empty page, as the query describes it. `limit` and `after` name its parameters.
pub fn page_of(query: &Query, limit: &str, after: &str) -> Result<Page, Error> {
    let text = |name| query.get(name).unwrap_or_default();
    let limit = request::number(query, limit)?.unwrap_or(MAX_ENTRIES);
    Ok(Page {
        delimiter: text("delimiter").to_owned(),
        limit: limit.min(MAX_ENTRIES),
        ..Page::of(text("prefix"), text(after))
    })
}

pub async fn list_objects(store: &dyn Store, request: Request) -> Result<Response> {
    let query = &request.query;
    let bucket = request.name.bucket();
    let is_v2 = request.operation == Operation::ListObjectsV2;
    let encoding = Encoding::of(query)?;
    let mut page = page_of(query, "max-keys", if is_v2 { "start-after" } else { "marker" })?;
    let mut result = encoding.heading(Element::new("ListBucketResult").with_text("Name", bucket), &page);
    if !is_v2 {
        result = result.with_text("Marker", encoding.encode(&page.after));
    } else if !page.after.is_empty() {
        result = result.with_text("StartAfter", encoding.encode(&page.after));
    }
    if is_v2 && let Some(token) = query.get("continuation-token") {
        result = result.with_text("ContinuationToken", token);
        if !token.is_empty() {
            page.after = decode_token(token)?;
            page.is_continued = true;
        }
    }
    let page = fill(store, bucket, page).await?;

    if is_v2 {
        result = result.with_text("KeyCount", page.entries.len());
    }
    if page.is_truncated && is_v2 {
        result = result.with_text("NextContinuationToken", BASE64_URL_SAFE_NO_PAD.encode(&page.after));
    } else if page.is_truncated {
        result = result.with_text("NextMarker", encoding.encode(&page.after));
    }
    let mut template = Element::new("Contents");
    let fetch_owner = query.get("fetch-owner").unwrap_or_default();
    if !is_v2 || fetch_owner.eq_ignore_ascii_case("true") {
        template = template.with(reply::account("Owner"));
    }
    Ok(with_entries(result, &page, &template, encoding).into_response())
}

/// Each object has the one version that S3 gives it in a bucket without versioning.
pub async fn list_versions(store: &dyn Store, request: Request) -> Result<Response> {
    let query = &request.query;
    let bucket = request.name.bucket();
    let encoding = Encoding::of(query)?;
    let page = page_of(query, "max-keys", "key-marker")?;
    let mut result = encoding
        .heading(Element::new("ListVersionsResult").with_text("Name", bucket), &page)
        .with_text("KeyMarker", encoding.encode(&page.after))
        .with_text("VersionIdMarker", query.get("version-id-marker").unwrap_or_default());
    let page = fill(store, bucket, page).await?;
    if page.is_truncated {
        result = result
            .with_text("NextKeyMarker", encoding.encode(&page.after))
            .with_text("NextVersionIdMarker", NULL_VERSION);
    }
    let template = Element::new("Version")
        .with_text("VersionId", NULL_VERSION)
        .with_text("IsLatest", true)
        .with(reply::account("Owner"));
    Ok(with_entries(result, &page, &template, encoding).into_response())
}

fn decode_token(token: &str) -> Result<String, Error> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(token).ok();
    let after = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
    after.ok_or_else(|| Error::invalid_argument("The continuation token is not valid."))
}

async fn fill(store: &dyn Store, bucket: &str, page: Page) -> Result<Page> {
    if page.limit == 0 || page.is_internal() {
        store.check_bucket(bucket).await?;
        return Ok(page);
    }
    store.list(bucket, page).await
}

/// `template` has the name of an object's element, and the fields that are the same for all.
fn with_entries(result: Element, page: &Page, template: &Element, encoding: Encoding) -> Element {
    let mut result = result
        .with_text("MaxKeys", page.limit)
        .with_text("IsTruncated", page.is_truncated);
    let mut groups = Vec::new();
    for (key, summary) in &page.entries {
        let Some(summary) = summary else {
            groups.push(encoding.common_prefix(key));
            continue;
        };
        let mut entry = Element::new(&template.name)
            .with_text("Key", encoding.encode(key))
            .with_text("LastModified", reply::xml_date(summary.modified))
            .with_text("ETag", reply::quoted(&summary.etag))
            .with_text("Size", summary.size)
            .with_text("StorageClass", summary.storage_class());
        entry.children.extend_from_slice(&template.children);
        result.children.push(entry);
    }
    result.children.extend(groups);
    result
}
