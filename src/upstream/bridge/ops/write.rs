//! PutObject and the two deletes.

use futures_util::{StreamExt, stream};
use http::StatusCode;

use super::{reply, request};
use crate::s3::xml::{self, Element};
use crate::s3::{Name, Request, Response};
use crate::upstream::bridge::errors::{Result, optional, unsupported};
use crate::upstream::bridge::object::Condition;
use crate::upstream::bridge::store::{PARALLEL_REQUESTS, Store};

pub async fn put(store: &dyn Store, mut request: Request) -> Result<Response> {
    let (mut new, body) = request::upload(&mut request)?;
    new.metadata = request::metadata(&request.headers)?;
    new.condition = request::condition(&request.headers)?;
    let checksum = new.checksum.clone();
    let written = store.write(&request.name, new, body).await?;
    Ok(reply::stored(&written, checksum.get()))
}

pub async fn delete(store: &dyn Store, request: Request) -> Result<Response> {
    let condition = request::condition(&request.headers)?;
    if condition == Condition::Absent {
        return Err(unsupported("If-None-Match on a delete").into());
    }
    delete_key(store, &request.name, &condition).await?;
    Ok(reply::empty(StatusCode::NO_CONTENT))
}

async fn delete_key(store: &dyn Store, name: &Name, condition: &Condition) -> Result<()> {
    match optional(request::check_existing_key(store, name).await)? {
        Some(()) => store.delete(name, condition).await,
        None => Ok(condition.check(None)?),
    }
}

pub async fn delete_many(store: &dyn Store, request: Request) -> Result<Response> {
    let document = xml::parse(&request.payload.body.read_all(xml::MAX_BODY).await?)?;
    if xml::keys_to_delete(&document)?.is_empty() {
        return Err(xml::malformed("expected at least one Object").into());
    }
    let bucket = request.name.bucket();
    store.check_bucket(bucket).await?;
    let deletes = document.all("Object").map(|object| delete_one(store, bucket, object));
    let deletes = stream::iter(deletes.collect::<Vec<_>>());
    let outcomes: Vec<_> = deletes.buffered(PARALLEL_REQUESTS).collect().await;

    let quiet = document.text_of("Quiet").unwrap_or_default();
    let is_quiet = quiet.trim().eq_ignore_ascii_case("true");
    let mut result = Element::new("DeleteResult");
    for (object, outcome) in document.all("Object").zip(outcomes) {
        let entry = |root| Element {
            children: object.all("Key").chain(object.all("VersionId")).cloned().collect(),
            ..Element::new(root)
        };
        match outcome {
            Ok(()) if is_quiet => {}
            Ok(()) => result.children.push(entry("Deleted")),
            Err(failure) if failure.may_land => return Err(failure),
            Err(failure) => {
                let entry = entry("Error").with_text("Code", failure.error.code);
                result.children.push(entry.with_text("Message", failure.error.message));
            }
        }
    }
    Ok(result.into_response())
}

async fn delete_one(store: &dyn Store, bucket: &str, object: &Element) -> Result<()> {
    let name = Name::new(bucket, object.text_of("Key").unwrap_or_default())?;
    request::check_version(object.text_of("VersionId").filter(|version| !version.is_empty()))?;
    if object.text_of("Size").or(object.text_of("LastModifiedTime")).is_some() {
        return Err(unsupported("conditions on size or time").into());
    }
    let condition = object.text_of("ETag").map(request::matching).unwrap_or_default();
    delete_key(store, &name, &condition).await
}
