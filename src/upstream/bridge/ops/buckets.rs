//! The operations on buckets.

use http::StatusCode;

use super::reply::{self, REGION};
use super::request;
use crate::s3::xml::{self, Element};
use crate::s3::{Error, Operation, Query, Request, Response};
use crate::upstream::bridge::errors::{Result, unsupported};
use crate::upstream::bridge::store::Store;

/// What S3 answers for a bucket that has no such configuration: an empty document with this root …
const EMPTY_CONFIGURATIONS: [(&str, &str); 4] = [
    ("accelerate", "AccelerateConfiguration"),
    ("logging", "BucketLoggingStatus"),
    ("notification", "NotificationConfiguration"),
    ("versioning", "VersioningConfiguration"),
];
/// … or a 404 with this code.
const MISSING_CONFIGURATIONS: [(&str, &str); 11] = [
    ("cors", "NoSuchCORSConfiguration"),
    ("encryption", "ServerSideEncryptionConfigurationNotFoundError"),
    ("lifecycle", "NoSuchLifecycleConfiguration"),
    ("object-lock", "ObjectLockConfigurationNotFoundError"),
    ("ownershipControls", "OwnershipControlsNotFoundError"),
    ("policy", "NoSuchBucketPolicy"),
    ("policyStatus", "NoSuchBucketPolicy"),
    ("publicAccessBlock", "NoSuchPublicAccessBlockConfiguration"),
    ("replication", "ReplicationConfigurationNotFoundError"),
    ("tagging", "NoSuchTagSet"),
    ("website", "NoSuchWebsiteConfiguration"),
];

pub async fn list(store: &dyn Store, request: Request) -> Result<Response> {
    let query = &request.query;
    let prefix = query.get("prefix").unwrap_or_default();
    let after = query.get("continuation-token").unwrap_or_default();
    let limit = request::number(query, "max-buckets")?.unwrap_or(usize::MAX);
    if limit == 0 {
        return Err(Error::invalid_argument("max-buckets is at least 1.").into());
    }
    let is_in_region = query.get("bucket-region").is_none_or(|region| region == REGION);
    let mut found = store.buckets().await?;
    found.retain(|(name, _)| is_in_region && name.starts_with(prefix) && name.as_str() > after);
    found.sort();

    let mut buckets = Element::new("Buckets");
    for (name, created) in found.iter().take(limit) {
        let bucket = Element::new("Bucket")
            .with_text("Name", name)
            .with_text("CreationDate", reply::xml_date(*created))
            .with_text("BucketRegion", REGION);
        buckets.children.push(bucket);
    }
    let mut result = Element::new("ListAllMyBucketsResult")
        .with(reply::account("Owner"))
        .with(buckets);
    if found.len() > limit
        && let Some((last, _)) = found.get(limit - 1)
    {
        result = result.with_text("ContinuationToken", last);
    }
    if !prefix.is_empty() {
        result = result.with_text("Prefix", prefix);
    }
    Ok(result.into_response())
}

pub async fn create(store: &dyn Store, request: Request) -> Result<Response> {
    // A region in the body means nothing here.
    let body = request.payload.body.read_all(xml::MAX_BODY).await?;
    if xml::parse(&body).is_ok_and(|document| document.all("Tags").any(|tags| !tags.children.is_empty())) {
        return Err(unsupported("a bucket's tags").into());
    }
    store.create_bucket(request.name.bucket()).await?;
    let mut response = reply::empty(StatusCode::OK);
    reply::set(&mut response, "location", request.name.to_path());
    Ok(response)
}

pub async fn delete(store: &dyn Store, request: Request) -> Result<Response> {
    store.delete_bucket(request.name.bucket()).await?;
    Ok(reply::empty(StatusCode::NO_CONTENT))
}

/// HeadBucket, GetBucketLocation, and the reads of a configuration.
pub async fn describe(store: &dyn Store, request: Request) -> Result<Response> {
    store.check_bucket(request.name.bucket()).await?;
    let mut response = match request.operation {
        Operation::HeadBucket => reply::empty(StatusCode::OK),
        Operation::GetBucketLocation => Element::new("LocationConstraint").into_response(),
        _ => configuration(&request.query)?.into_response(),
    };
    reply::set(&mut response, "x-amz-bucket-region", REGION);
    Ok(response)
}

fn configuration(query: &Query) -> Result<Element, Error> {
    if query.has("requestPayment") {
        return Ok(Element::new("RequestPaymentConfiguration").with_text("Payer", "BucketOwner"));
    }
    if let Some((_, root)) = EMPTY_CONFIGURATIONS.iter().find(|(name, _)| query.has(name)) {
        return Ok(Element::new(root));
    }
    Err(match MISSING_CONFIGURATIONS.iter().find(|(name, _)| query.has(name)) {
        Some((_, code)) => Error::new(StatusCode::NOT_FOUND, *code, "The bucket has no such configuration."),
        None => unsupported("this configuration"),
    })
}
