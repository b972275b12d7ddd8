//! Where unfinished multipart uploads are kept: as objects of the bridge's own, in the bucket that they are for.
//! So they outlive a restart, and any proxy before the same store can carry them on.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::page::Page;
use super::store::{Condition, Description, Draft, OWN_FOLDER, Result, Store, Summary, is_missing_key};
use super::write::PARALLEL_DELETES;
use crate::s3::{Error, Name};
use crate::upstream::Failure;

pub const MAX_PARTS: usize = 10_000;
/// An upload that has had no new part for this long is removed.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
/// How many unfinished uploads of one bucket can be listed.
const MAX_UPLOADS: usize = 10_000;
const MAX_MANIFEST: usize = 128 << 10;
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub key: String,
    #[serde(flatten)]
    pub description: Description,
}

pub struct Uploads {
    store: Arc<dyn Store>,
    /// Lies inside the upstream's prefix, since its credentials may reach no further.
    folder: String,
}

pub fn no_such_upload() -> Error {
    Error::new(
        StatusCode::NOT_FOUND,
        "NoSuchUpload",
        "The upload does not exist: it may be complete or aborted.",
    )
}

fn as_missing_upload(failure: Failure) -> Failure {
    if is_missing_key(&failure) {
        no_such_upload().into()
    } else {
        failure
    }
}

/// Ends an upload's id, and so ties it to its key without a look at the manifest.
fn mark_of(key: &str) -> String {
    hex::encode(&Sha256::digest(key)[..8])
}

impl Uploads {
    pub fn new(store: Arc<dyn Store>, prefix: &str) -> Self {
        Self {
            store,
            folder: format!("{prefix}{OWN_FOLDER}"),
        }
    }

    fn manifest_name(&self, bucket: &str, id: &str) -> Result<Name> {
        Ok(Name::new(bucket, &format!("{}/uploads/{id}", self.folder))?)
    }

    pub fn part_name(&self, bucket: &str, id: &str, number: usize) -> Result<Name> {
        Ok(Name::new(bucket, &format!("{}/parts/{id}/{number:05}", self.folder))?)
    }

    /// The new upload's id. Ids sort by the time at which they were made.
    pub async fn begin(&self, name: &Name, description: Description) -> Result<String> {
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_micros();
        let id = format!("{now:016x}{:016x}{}", fastrand::u64(..), mark_of(name.key()));
        let manifest = Manifest {
            format: FORMAT,
            key: name.key().to_owned(),
            description,
        };
        let json = serde_json::to_vec(&manifest).map_err(|error| Error::internal(error.to_string()))?;
        let draft = Draft {
            size: json.len() as u64,
            ..Draft::default()
        };
        self.store
            .write(&self.manifest_name(name.bucket(), &id)?, draft, json.into())
            .await?;
        Ok(id)
    }

    /// Checks that `id`, as a client gave it, is an unfinished upload of `name`.
    pub async fn check(&self, name: &Name, id: &str) -> Result<()> {
        if id.len() != 48 || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) || !id.ends_with(&mark_of(name.key())) {
            return Err(no_such_upload().into());
        }
        self.store
            .head(&self.manifest_name(name.bucket(), id)?)
            .await
            .map(drop)
            .map_err(as_missing_upload)
    }

    pub async fn manifest(&self, bucket: &str, id: &str) -> Result<Manifest> {
        let (_, body) = self
            .store
            .read(&self.manifest_name(bucket, id)?, None)
            .await
            .map_err(as_missing_upload)?;
        let manifest = serde_json::from_slice::<Manifest>(&body.read_all(MAX_MANIFEST).await?).ok();
        Ok(manifest
            .filter(|manifest| manifest.format == FORMAT)
            .ok_or_else(no_such_upload)?)
    }

    /// In the order of their numbers.
    pub async fn parts(&self, bucket: &str, id: &str) -> Result<Vec<(usize, Summary)>> {
        let found = self.below(bucket, &format!("parts/{id}/"), "", MAX_PARTS).await?;
        Ok(found
            .into_iter()
            .filter_map(|(number, summary)| Some((number.parse().ok()?, summary?)))
            .collect())
    }

    /// The key, id and start of each unfinished upload, in that order.
    pub async fn all(&self, bucket: &str) -> Result<Vec<(String, String, SystemTime)>> {
        let found = self.below(bucket, "uploads/", "", MAX_UPLOADS + 1).await?;
        if found.len() > MAX_UPLOADS {
            return Err(
                Error::not_implemented("Over 10,000 unfinished uploads cannot be listed in this store.").into(),
            );
        }
        let described = stream::iter(found).map(|(id, summary)| async move {
            match self.manifest(bucket, &id).await {
                Ok(manifest) => Ok(summary.map(|summary| (manifest.key, id, summary.modified))),
                Err(failure) if failure.error == no_such_upload() => Ok(None),
                Err(failure) => Err(failure),
            }
        });
        let described: Vec<_> = described.buffer_unordered(16).try_collect().await?;
        let mut uploads: Vec<_> = described.into_iter().flatten().collect();
        uploads.sort();
        Ok(uploads)
    }

    /// The manifest goes first, so that what a crash leaves is no upload with missing parts.
    pub async fn remove(&self, bucket: &str, id: &str) -> Result<()> {
        self.store
            .delete(&self.manifest_name(bucket, id)?, &Condition::Always)
            .await?;
        let parts = stream::iter(self.parts(bucket, id).await?).map(Ok);
        let delete = |(number, _)| async move {
            self.store
                .delete(&self.part_name(bucket, id, number)?, &Condition::Always)
                .await
        };
        parts.try_for_each_concurrent(PARALLEL_DELETES, delete).await
    }

    /// Removes the uploads, and the parts of no upload, that nothing has been added to since `cutoff`.
    pub async fn remove_abandoned(&self, bucket: &str, cutoff: SystemTime) -> Result<()> {
        let manifests = self.below(bucket, "uploads/", "", MAX_UPLOADS).await?;
        let folders = self.below(bucket, "parts/", "/", MAX_UPLOADS).await?;
        let ids = manifests.iter().chain(&folders).map(|(id, _)| id.trim_end_matches('/'));
        for id in ids.collect::<std::collections::BTreeSet<_>>() {
            let started = manifests
                .iter()
                .find(|(each, _)| each == id)
                .and_then(|(_, summary)| summary.as_ref());
            let is_old = |summary: &Summary| summary.modified < cutoff;
            if started.is_none_or(is_old) && self.parts(bucket, id).await?.iter().all(|(_, part)| is_old(part)) {
                self.remove(bucket, id).await?;
            }
        }
        Ok(())
    }

    /// About `most` entries of one of our folders, named from there.
    async fn below(
        &self,
        bucket: &str,
        folder: &str,
        delimiter: &str,
        most: usize,
    ) -> Result<Vec<(String, Option<Summary>)>> {
        let prefix = format!("{}/{folder}", self.folder);
        let (mut found, mut after) = (Vec::new(), String::new());
        loop {
            let page = Page {
                delimiter: delimiter.to_owned(),
                ..Page::of(&prefix, &after)
            };
            let page = self.store.list(bucket, page).await?;
            let named = |(key, summary): (String, _)| Some((key.strip_prefix(&prefix)?.to_owned(), summary));
            found.extend(page.entries.into_iter().filter_map(named));
            if !page.is_truncated || found.len() >= most {
                return Ok(found);
            }
            after = page.after;
        }
    }
}
