//! ListObjects in both versions, and the operations on buckets.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::StatusCode;

use super::page::{MAX_ENTRIES, Page};
use super::store::Result;
use super::{Bridge, headers, reply};
use crate::s3::xml::{self, Element};
use crate::s3::{Error, Operation, Query, Request, Response, encode_path};

/// How a listing spells keys.
pub struct Spelling {
    is_encoded: bool,
}

impl Spelling {
    pub fn of(query: &Query) -> Result<Self> {
        match query.get("encoding-type") {
            None | Some("") => Ok(Self { is_encoded: false }),
            Some("url") => Ok(Self { is_encoded: true }),
            Some(_) => Err(Error::invalid_argument("The only encoding-type is url.").into()),
        }
    }

    pub fn spell(&self, key: &str) -> String {
        if self.is_encoded {
            encode_path(key).to_string()
        } else {
            key.to_owned()
        }
    }

    /// The start of a listing's document, which repeats what was asked.
    pub fn heading(&self, root: Element, page: &Page) -> Element {
        let mut root = root.with_text("Prefix", self.spell(&page.prefix));
        if !page.delimiter.is_empty() {
            root = root.with_text("Delimiter", self.spell(&page.delimiter));
        }
        if self.is_encoded {
            root.with_text("EncodingType", "url")
        } else {
            root
        }
    }
}

/// An empty page, as the query describes it.
pub fn page_of(query: &Query, limit: &str, after: &str) -> Result<Page> {
    let text = |name| query.get(name).unwrap_or_default();
    let limit = headers::number(query, limit)?.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES);
    Ok(Page {
        delimiter: text("delimiter").to_owned(),
        limit,
        ..Page::of(text("prefix"), text(after))
    })
}

const MOST_MARKERS: usize = 16;

impl Bridge {
    pub(super) async fn list(&self, request: Request) -> Result<Response> {
        let (query, bucket) = (&request.query, request.name.bucket());
        let is_v2 = request.operation == Operation::ListObjectsV2;
        let spelling = Spelling::of(query)?;
        let mut page = page_of(query, "max-keys", if is_v2 { "start-after" } else { "marker" })?;
        let mut result = spelling.heading(Element::new("ListBucketResult").with_text("Name", bucket), &page);
        if !is_v2 || !page.after.is_empty() {
            result = result.with_text(if is_v2 { "StartAfter" } else { "Marker" }, spelling.spell(&page.after));
        }
        page.is_continued = !is_v2 && self.last_markers.lock().contains(&page.after);
        if let Some(token) = query
            .get("continuation-token")
            .filter(|token| is_v2 && !token.is_empty())
        {
            let after = BASE64_URL_SAFE_NO_PAD
                .decode(token)
                .ok()
                .and_then(|bytes| String::from_utf8(bytes).ok());
            page.after = after.ok_or_else(|| Error::invalid_argument("The continuation token is not valid."))?;
            page.is_continued = true;
            result = result.with_text("ContinuationToken", token);
        }
        if page.limit == 0 || page.is_inside_own_folder() {
            self.store.check_bucket(bucket).await?;
        } else {
            page = self.store.list(bucket, page).await?;
        }

        result = result
            .with_text("MaxKeys", page.limit)
            .with_text("IsTruncated", page.is_truncated);
        if is_v2 {
            result = result.with_text("KeyCount", page.entries.len());
        }
        if page.is_truncated && is_v2 {
            result = result.with_text("NextContinuationToken", BASE64_URL_SAFE_NO_PAD.encode(&page.after));
        } else if page.is_truncated {
            let mut markers = self.last_markers.lock();
            markers.truncate(MOST_MARKERS - 1);
            markers.push_front(page.after.clone());
            result = result.with_text("NextMarker", spelling.spell(&page.after));
        }
        let mut groups = Vec::new();
        for (key, summary) in page.entries {
            let Some(summary) = summary else {
                groups.push(Element::new("CommonPrefixes").with_text("Prefix", spelling.spell(&key)));
                continue;
            };
            let entry = Element::new("Contents")
                .with_text("Key", spelling.spell(&key))
                .with_text("LastModified", reply::xml_date(summary.modified))
                .with_text("ETag", reply::quoted(&summary.etag))
                .with_text("Size", summary.size)
                .with_text("StorageClass", "STANDARD");
            result.children.push(entry);
        }
        result.children.extend(groups);
        Ok(result.into_response())
    }

    pub(super) async fn list_buckets(&self) -> Result<Response> {
        let mut all = self.store.buckets().await?;
        all.sort();
        let mut buckets = Element::new("Buckets");
        for (name, created) in all {
            let bucket = Element::new("Bucket").with_text("Name", name);
            buckets
                .children
                .push(bucket.with_text("CreationDate", reply::xml_date(created)));
        }
        let owner = Element::new("Owner")
            .with_text("ID", "nearside")
            .with_text("DisplayName", "nearside");
        Ok(Element::new("ListAllMyBucketsResult")
            .with(owner)
            .with(buckets)
            .into_response())
    }

    pub(super) async fn create_bucket(&self, request: Request) -> Result<Response> {
        // The body can only name a region, and these stores have one place.
        request.payload.body.read_all(xml::MAX_BODY).await?;
        self.store.create_bucket(request.name.bucket()).await?;
        let mut response = reply::empty(StatusCode::OK);
        reply::set(&mut response, "location", request.name.to_path());
        Ok(response)
    }

    /// HeadBucket, and the two questions whose true answer is an empty document.
    pub(super) async fn describe_bucket(&self, request: Request) -> Result<Response> {
        self.store.check_bucket(request.name.bucket()).await?;
        let mut response = match request.operation {
            Operation::HeadBucket => reply::empty(StatusCode::OK),
            Operation::GetBucketLocation => Element::new("LocationConstraint").into_response(),
            _ => Element::new("VersioningConfiguration").into_response(),
        };
        reply::set(&mut response, "x-amz-bucket-region", "us-east-1");
        Ok(response)
    }
}
