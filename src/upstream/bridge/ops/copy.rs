//! CopyObject: inside the store if it can, and otherwise through the proxy.

use http::{HeaderMap, StatusCode};

use super::{reply, request};
use crate::s3::xml::Element;
use crate::s3::{Conditions, CopySource, Error, Name, Request, Response, Verdict, copy, header};
use crate::upstream::bridge::errors::Result;
use crate::upstream::bridge::metadata::Checksum;
use crate::upstream::bridge::object::{Condition, NewObject, Object, Written};
use crate::upstream::bridge::store::Store;
use crate::upstream::bridge::{body, checksum};

pub async fn copy_object(store: &dyn Store, request: Request) -> Result<Response> {
    let source = source_name(store, request.copy_source()?).await?;
    let is_guarded = needs_guard(&source, &request.name, &request::condition(&request.headers)?);
    match copy_from(store, &source, &request.name, &request.headers).await {
        Ok((written, checksum)) => {
            let document = reply::with_checksum(Element::new("CopyObjectResult"), checksum.as_ref());
            Ok(reply::copied(document, &written))
        }
        Err(failure) if is_guarded && failure.error == Error::precondition_failed() => {
            let message = "The object changed during the copy.";
            Err(Error::new(StatusCode::CONFLICT, "OperationAborted", message).into())
        }
        Err(failure) => Err(failure),
    }
}

/// A copy onto itself must not bring the old bytes back over a write that came meanwhile.
fn needs_guard(source: &Name, target: &Name, condition: &Condition) -> bool {
    source == target && matches!(condition, Condition::Always | Condition::Present)
}

async fn copy_from(
    store: &dyn Store,
    source: &Name,
    target: &Name,
    headers: &HeaderMap,
) -> Result<(Written, Option<Checksum>)> {
    let version = store.head(source).await?;
    let new = plan(source, &version, target, headers)?;
    // Only the proxy can compute a checksum that the client asks for.
    let has_checksum = request::checksum_algorithm(headers).is_none() || new.metadata.checksum.is_some();
    if has_checksum && let Some(written) = store.copy(source, &version, target, &new).await? {
        return Ok((written, new.metadata.checksum));
    }

    let (version, data) = store.read(source, None).await?;
    let new = plan(source, &version, target, headers)?;
    let of_source = version.metadata.checksum.map(|checksum| checksum.algorithm);
    let data = match request::checksum_algorithm(headers).or(of_source) {
        Some(algorithm) if new.metadata.checksum.is_none() => {
            checksum::computing(&algorithm, new.size, data, new.checksum.clone())?
        }
        _ => body::exactly(new.size, data),
    };
    let written = store.write(target, new.clone(), data).await?;
    Ok((written, new.final_metadata().checksum))
}

/// The object that a copy of this version makes.
fn plan(source: &Name, version: &Object, target: &Name, headers: &HeaderMap) -> Result<NewObject, Error> {
    check_source(headers, version)?;
    let asked = request::metadata(headers)?;
    let algorithm = request::checksum_algorithm(headers);
    let mut new = NewObject::of_size(copy::check_size(version.summary.size)?);
    if copy::replaces(headers, "x-amz-metadata-directive")? {
        new.metadata.headers = asked.headers;
    } else if source == target && algorithm.is_none() {
        let message = "A copy onto itself must replace the metadata.";
        return Err(Error::bad_request("InvalidRequest", message));
    } else {
        new.metadata.headers = version.metadata.headers.clone();
    }
    if copy::replaces(headers, "x-amz-tagging-directive")? {
        new.metadata.tags = asked.tags;
    } else {
        new.metadata.tags = version.metadata.tags.clone();
    }
    if source == target && !version.metadata.parts.is_empty() {
        new.metadata.parts = version.metadata.parts.clone();
        new.etag = Some(version.summary.etag.clone());
    }
    if let Some(checksum) = &version.metadata.checksum
        && !checksum.is_composite()
        && algorithm.is_none_or(|algorithm| algorithm == checksum.algorithm)
    {
        new.metadata.checksum = Some(checksum.clone());
    }
    new.condition = request::condition(headers)?;
    if needs_guard(source, target, &new.condition) {
        new.condition = Condition::Matches(version.summary.etag.clone());
    }
    Ok(new)
}

pub async fn source_name(store: &dyn Store, source: Option<CopySource>) -> Result<Name> {
    let source = source.ok_or_else(|| Error::invalid_argument("A copy needs a source."))?;
    request::check_version(source.version_id.as_deref())?;
    request::check_existing_key(store, &source.name).await?;
    Ok(source.name)
}

/// Whether the conditions on a copy's source hold.
pub fn check_source(headers: &HeaderMap, source: &Object) -> Result<(), Error> {
    let conditions = Conditions {
        if_match: header(headers, "x-amz-copy-source-if-match"),
        if_none_match: header(headers, "x-amz-copy-source-if-none-match"),
        if_modified_since: header(headers, "x-amz-copy-source-if-modified-since"),
        if_unmodified_since: header(headers, "x-amz-copy-source-if-unmodified-since"),
    };
    let modified = reply::whole_seconds(source.summary.modified);
    match conditions.evaluate(&source.summary.etag, Some(modified)) {
        Verdict::Proceed => Ok(()),
        Verdict::NotModified | Verdict::Failed => Err(Error {
            message: "A condition on the copy's source does not hold.".into(),
            ..Error::precondition_failed()
        }),
    }
}
