//! Multipart uploads: each part is an object, and GCS composes them.

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode};

use super::api::Gcs;
use crate::s3::xml::Element;
use crate::s3::{Body, Name, header};
use crate::upstream::Failure;
use crate::upstream::bridge::errors::{Result, invalid_part, optional};
use crate::upstream::bridge::object::{NewObject, Object, Written};
use crate::upstream::bridge::store::{PARALLEL_REQUESTS, Store};
use crate::upstream::bridge::stores::cloud::client::{Call, Reply, unreadable};
use crate::upstream::bridge::stores::cloud::provider::Part;

const MAX_COMPONENTS: usize = 32;
/// Names the part that a checksum's own object is about.
const PART_ETAG: &str = "x-amz-meta-etag";

/// An object's key and generation.
type Component = (String, String);

/// A checksum that follows the data comes too late for the part's own metadata, so it gets an empty object.
pub async fn write(store: &dyn Store, name: &Name, new: NewObject, body: Body) -> Result<Written> {
    let is_known = new.final_metadata().checksum.is_some();
    let written = store.write(name, new.clone(), body).await?;
    if let Some(checksum) = new.checksum.get().filter(|_| !is_known) {
        let mut note = NewObject::default();
        note.metadata.headers.insert(PART_ETAG.into(), written.etag.clone());
        note.metadata
            .headers
            .insert("x-amz-meta-checksum".into(), serde_json::json!(checksum).to_string());
        store.write(&checksum_name(name)?, note, Body::Empty).await?;
    }
    Ok(written)
}

pub async fn head(store: &dyn Store, name: &Name) -> Result<Object> {
    let mut part = store.head(name).await?;
    if part.metadata.checksum.is_none()
        && let Some(note) = optional(store.head(&checksum_name(name)?).await)?
        && note.metadata.headers.get(PART_ETAG) == Some(&part.summary.etag)
        && let Some(text) = note.metadata.headers.get("x-amz-meta-checksum")
    {
        part.metadata.checksum = serde_json::from_str(text).ok();
    }
    Ok(part)
}

fn checksum_name(part: &Name) -> Result<Name> {
    Ok(Name::new(part.bucket(), &format!("{}.checksum", part.key()))?)
}

/// `None` for a store that has no generations, such as an emulator.
pub async fn join(gcs: &Gcs, parts: &[Part], key: &str, headers: HeaderMap) -> Result<Option<Reply>> {
    let component = |(name, part): &Part| Some((name.key().to_owned(), part.copy_id.clone()?));
    let Some(mut components) = parts.iter().map(component).collect::<Option<Vec<Component>>>() else {
        return Ok(None);
    };
    while components.len() > MAX_COMPONENTS {
        let groups: Vec<_> = components.chunks(MAX_COMPONENTS).map(<[Component]>::to_vec).collect();
        let composed = stream::iter(groups).map(|group| compose_beside(gcs, group));
        components = composed.buffered(PARALLEL_REQUESTS).try_collect().await?;
    }
    let reply = compose(gcs, &components, key, headers).await?;
    match reply.status {
        StatusCode::NOT_IMPLEMENTED => Ok(None),
        StatusCode::NOT_FOUND => Err(invalid_part().into()),
        _ => Ok(Some(reply)),
    }
}

/// Composes a new object among the parts, where it is removed with them.
async fn compose_beside(gcs: &Gcs, group: Vec<Component>) -> Result<Component> {
    let (directory, _) = group
        .first()
        .and_then(|(key, _)| key.rsplit_once('/'))
        .ok_or_else(invalid_part)?;
    let key = format!("{directory}/joined-{:016x}", fastrand::u64(..));
    let composing = async { compose(gcs, &group, &key, HeaderMap::new()).await?.accepted().await };
    let reply = composing.await.map_err(|failure| match failure.error.status {
        StatusCode::NOT_FOUND => invalid_part().into(),
        // The client's object is untouched.
        _ => Failure::from(failure.error),
    })?;
    let generation = header(&reply.headers, "x-goog-generation").ok_or_else(unreadable)?;
    Ok((key, generation.to_owned()))
}

async fn compose(gcs: &Gcs, components: &[Component], key: &str, headers: HeaderMap) -> Result<Reply> {
    let mut request = Element::new("ComposeRequest");
    for (name, generation) in components {
        request = request.with(
            Element::new("Component")
                .with_text("Name", name)
                .with_text("Generation", generation),
        );
    }
    let document = request.to_document_in(None);
    let mut call = Call::put(key, headers, document.len() as u64, document.into());
    call.query.set("compose", "");
    call.is_copy = true;
    gcs.call(call).await
}
