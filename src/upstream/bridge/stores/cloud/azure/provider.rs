//! How Azure spells each of the bridge's needs.
//!
//! In a hierarchical namespace a directory is what S3 calls the marker `directory/`, and no object under its bare name.

use std::sync::Arc;

use async_trait::async_trait;
use http::{HeaderMap, Method};

use super::api::Azure;
use super::{blocks, listing};
use crate::s3::{Body, CONTENT_HEADERS, Error, Name, header};
use crate::upstream::bridge::errors::{Result, invalid_key};
use crate::upstream::bridge::object::{Condition, NewObject, Object, Written};
use crate::upstream::bridge::page::Page;
use crate::upstream::bridge::store::{Slice, Store};
use crate::upstream::bridge::stores::cloud::client::{Call, Reply, one_header};
use crate::upstream::bridge::stores::cloud::provider::{Part, Provider};

/// NoSuchKey for a directory under its bare name, and for a file under a marker's.
fn check_kind(key: &str, reply: &HeaderMap) -> Result<(), Error> {
    match header(reply, "x-ms-resource-type") {
        Some(kind) if (kind == "directory") != key.ends_with('/') => Err(Error::no_such_key()),
        _ => Ok(()),
    }
}

impl Azure {
    async fn check_exists(&self, key: &str) -> Result<()> {
        let reply = self.call(Call::new(Method::HEAD, key)).await?.accepted().await?;
        Ok(check_kind(key, &reply.headers)?)
    }

    async fn make_directory(&self, path: &str, mut headers: HeaderMap) -> Result<Reply> {
        let existing = self.call(Call::new(Method::HEAD, path)).await?;
        if existing.is_success() {
            if header(&existing.headers, "x-ms-resource-type") != Some("directory") {
                return Err(invalid_key("a file has the directory's name").into());
            }
            if headers.contains_key("if-none-match") {
                return Err(Error::precondition_failed().into());
            }
            return Ok(existing);
        }
        headers.extend(one_header("x-ms-meta-hdi_isfolder", "true")?);
        headers.extend(one_header("x-ms-blob-type", "BlockBlob")?);
        self.call(Call::put(path, headers, 0, Body::Empty)).await
    }
}

#[async_trait]
impl Provider for Azure {
    const METADATA: &'static str = "x-ms-meta-";
    const NAMES_ARE_IDENTIFIERS: bool = true;
    const HAS_SUFFIX_RANGES: bool = false;

    fn bucket(&self) -> &str {
        &self.container
    }

    fn principal(&self) -> String {
        self.principal.clone()
    }

    async fn send(&self, call: Call) -> Result<Reply> {
        self.call(call).await
    }

    fn content_header(name: &str, _: &str) -> Option<String> {
        (CONTENT_HEADERS.contains(&name) && name != "expires").then(|| format!("x-ms-blob-{name}"))
    }

    /// Azure would refuse these, or take them for another name.
    fn check_key(key: &str) -> Result<(), Error> {
        let is_odd = |character: char| character.is_control() || ['\\', '\u{FFFE}', '\u{FFFF}'].contains(&character);
        if key.contains(is_odd) || key.split('/').any(|segment| segment.ends_with('.')) || key.split('/').count() > 254
        {
            return Err(invalid_key(
                "Azure takes up to 254 segments, none ending in a dot, and no \\ or control character",
            ));
        }
        Ok(())
    }

    async fn precondition(&self, key: &str, condition: &Condition) -> Result<HeaderMap> {
        match condition {
            Condition::Always => Ok(HeaderMap::new()),
            Condition::Absent => one_header("if-none-match", "*"),
            // Azurite lets `*` match a blob that is missing.
            Condition::Present => {
                self.check_exists(key).await?;
                one_header("if-match", "*")
            }
            Condition::Matches(etag) => one_header("if-match", format!("\"{etag}\"")),
        }
    }

    fn describe(key: &str, reply: &HeaderMap, object: &mut Object) -> Result<(), Error> {
        object.summary.is_archived = header(reply, "x-ms-access-tier") == Some("Archive");
        check_kind(key, reply)
    }

    async fn put(&self, key: &str, headers: HeaderMap, size: u64, body: Body) -> Result<Reply> {
        if let Some(path) = key.strip_suffix('/')
            && self.is_hierarchical().await? == Some(true)
        {
            if size > 0 {
                return Err(invalid_key("a directory holds no bytes").into());
            }
            return self.make_directory(path, headers).await;
        }
        if size > self.block {
            return blocks::put(self, key, headers, size, body).await;
        }
        let mut call = Call::put(key, headers, size, body);
        call.set("x-ms-blob-type", "BlockBlob")?;
        self.call(call).await
    }

    async fn delete(&self, key: &str, headers: HeaderMap) -> Result<()> {
        if self.is_hierarchical().await? != Some(false) {
            self.check_exists(key).await?;
        }
        let call = || Call {
            headers: headers.clone(),
            ..Call::new(Method::DELETE, key)
        };
        let mut reply = self.call(call()).await?;
        if reply.azure_code() == Some("SnapshotsPresent") {
            let mut call = call();
            call.set("x-ms-delete-snapshots", "include")?;
            reply = self.call(call).await?;
        }
        // In S3 too, deleting a marker leaves what is under it.
        if matches!(reply.azure_code(), Some("DirectoryIsNotEmpty" | "DirectoryNotEmpty")) {
            return Ok(());
        }
        reply.accepted().await.map(drop)
    }

    async fn list(&self, page: Page) -> Result<Page> {
        listing::list(self, page).await
    }

    async fn copy(&self, source: &str, version: &Object, key: &str, headers: HeaderMap) -> Result<Option<Reply>> {
        blocks::copy(self, source, version, key, headers).await
    }

    async fn write_part(
        &self,
        store: &dyn Store,
        name: &Name,
        target: &str,
        new: NewObject,
        body: Body,
    ) -> Result<Written> {
        blocks::write_part(self, store, name, target, new, body).await
    }

    async fn copy_part(
        &self,
        store: &dyn Store,
        source: &Slice<'_>,
        name: &Name,
        target: &str,
    ) -> Result<Option<Written>> {
        blocks::copy_part(self, store, source, name, target).await
    }

    async fn head_part(&self, store: &dyn Store, name: &Name) -> Result<Object> {
        blocks::head_part(store, name).await
    }

    async fn join(
        &self,
        store: Arc<dyn Store>,
        parts: &[Part],
        key: &str,
        headers: HeaderMap,
    ) -> Result<Option<Reply>> {
        blocks::join(self, store, parts, key, headers).await.map(Some)
    }
}
