//! Where unfinished multipart uploads are kept: as objects of the bridge's own, in the bucket that they are for.
//! So they outlive a restart, and any proxy in front of the same store can carry them on. As in S3, an upload stays
//! until it is completed or aborted.
//!
//! Stored format, version 1, inside the upstream's prefix:
//!
//! | key | holds |
//! |---|---|
//! | `.nearside/uploads/ID` | a [`Manifest`], as JSON |
//! | `.nearside/parts/ID/NNNNN` | a part, as [`Store::write_part`] keeps it |
//! | `.nearside/parts/ID/used` | where the store needs it, the record that `used_parts.rs` describes |
//!
//! A listing of the unfinished uploads has to read each manifest once. With thousands of uploads, the first such
//! listing therefore takes a client a few tries.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use moka::sync::Cache;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::s3::{Error, Name};
use crate::upstream::bridge::errors::{Result, optional};
use crate::upstream::bridge::metadata::Metadata;
use crate::upstream::bridge::object::{Condition, INTERNAL_DIRECTORY, NewObject, Written};
use crate::upstream::bridge::page::{Entry, Page};
use crate::upstream::bridge::store::{PARALLEL_REQUESTS, Store};

const MAX_MANIFEST: usize = 128 << 10;
const FORMAT: u32 = 1;
/// About 10,000 uploads.
const LISTED_WEIGHT: u64 = 8 << 20;
/// The memory of one cached upload, to which twice the length of its manifest is added.
const UPLOAD_WEIGHT: u32 = 512;

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub key: String,
    /// In lower case. Every part gets a checksum of this algorithm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum_algorithm: Option<String>,
    /// `COMPOSITE` or `FULL_OBJECT`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum_type: Option<String>,
    #[serde(flatten)]
    pub metadata: Metadata,
}

impl Manifest {
    pub fn new(key: &str, metadata: Metadata) -> Self {
        Self {
            format: FORMAT,
            key: key.to_owned(),
            checksum_algorithm: None,
            checksum_type: None,
            metadata,
        }
    }
}

#[derive(Clone)]
pub struct Upload {
    pub id: String,
    pub started: SystemTime,
    pub manifest: Manifest,
}

pub struct Uploads {
    pub store: Arc<dyn Store>,
    /// Lies inside the upstream's prefix, since its credentials may reach no further.
    directory: String,
    /// By bucket and id, with their weights. A manifest never changes, so a listing reads only the new ones.
    listed: Cache<(String, String), (Upload, u32)>,
}

fn no_such_upload() -> Error {
    let message = "The upload does not exist: it may be complete or aborted.";
    Error::new(StatusCode::NOT_FOUND, "NoSuchUpload", message)
}

/// Ends an upload's id, and so ties it to its key.
fn key_digest(key: &str) -> String {
    hex::encode(&Sha256::digest(key)[..8])
}

impl Uploads {
    pub fn new(store: Arc<dyn Store>, prefix: &str) -> Self {
        Self {
            store,
            directory: format!("{prefix}{INTERNAL_DIRECTORY}"),
            listed: Cache::builder()
                .max_capacity(LISTED_WEIGHT)
                .weigher(|_, (_, weight)| *weight)
                .build(),
        }
    }

    fn name(&self, bucket: &str, path: &str) -> Result<Name> {
        Ok(Name::new(bucket, &format!("{}/{path}", self.directory))?)
    }

    pub fn part_name(&self, bucket: &str, id: &str, number: usize) -> Result<Name> {
        self.name(bucket, &format!("parts/{id}/{number:05}"))
    }

    pub fn used_parts_name(&self, bucket: &str, id: &str) -> Result<Name> {
        self.name(bucket, &format!("parts/{id}/used"))
    }

    /// The new upload's id. Ids sort by the time at which they were made.
    pub async fn create(&self, bucket: &str, manifest: &Manifest) -> Result<(String, Written)> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let id = format!("{now:016x}{:016x}{}", fastrand::u64(..), key_digest(&manifest.key));
        let json = serde_json::to_vec(manifest).map_err(|error| Error::internal(error.to_string()))?;
        let name = self.name(bucket, &format!("uploads/{id}"))?;
        let new = NewObject::of_size(json.len() as u64);
        Ok((id, self.store.write(&name, new, json.into()).await?))
    }

    /// The unfinished upload of `name` that a client calls `id`.
    pub async fn open(&self, name: &Name, id: &str) -> Result<Manifest> {
        let is_well_formed = id.len() == 48 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_well_formed || !id.ends_with(&key_digest(name.key())) {
            return Err(no_such_upload().into());
        }
        Ok(self.read(name.bucket(), id).await?.ok_or_else(no_such_upload)?.manifest)
    }

    async fn read(&self, bucket: &str, id: &str) -> Result<Option<Upload>> {
        let name = self.name(bucket, &format!("uploads/{id}"))?;
        let Some((object, body)) = optional(self.store.read(&name, None).await)? else {
            return Ok(None);
        };
        Ok(
            match serde_json::from_slice::<Manifest>(&body.read_all(MAX_MANIFEST).await?) {
                Ok(manifest) if manifest.format == FORMAT => Some(Upload {
                    id: id.to_owned(),
                    started: object.summary.modified,
                    manifest,
                }),
                _ => None,
            },
        )
    }

    /// In ascending order.
    pub async fn part_numbers(&self, bucket: &str, id: &str) -> Result<Vec<usize>> {
        let entries = self.below(bucket, &format!("parts/{id}/"), "");
        let numbers = entries.try_filter_map(|(name, _)| async move { Ok(name.parse::<usize>().ok()) });
        numbers.try_collect().await
    }

    /// The unfinished uploads, in no order.
    pub fn all<'a>(&'a self, bucket: &'a str) -> BoxStream<'a, Result<Upload>> {
        self.below(bucket, "uploads/", "")
            .map_ok(move |(id, _)| self.read_listed(bucket, id))
            .try_buffer_unordered(PARALLEL_REQUESTS)
            .try_filter_map(|upload| async move { Ok(upload) })
            .boxed()
    }

    async fn read_listed(&self, bucket: &str, id: String) -> Result<Option<Upload>> {
        let key = (bucket.to_owned(), id);
        if let Some((upload, _)) = self.listed.get(&key) {
            return Ok(Some(upload));
        }
        let found = self.read(bucket, &key.1).await?;
        if let Some(upload) = &found {
            let text = serde_json::to_vec(&upload.manifest).unwrap_or_default();
            self.listed
                .insert(key, (upload.clone(), UPLOAD_WEIGHT + 2 * text.len() as u32));
        }
        Ok(found)
    }

    /// The manifest is removed first. A crash then leaves only orphaned parts, and never an upload that lacks some of
    /// its parts.
    pub async fn remove(&self, bucket: &str, id: &str) -> Result<()> {
        let delete = |path: String| async move {
            let name = self.name(bucket, &path)?;
            self.store.delete(&name, &Condition::Always).await
        };
        delete(format!("uploads/{id}")).await?;
        let directory = format!("parts/{id}/");
        self.below(bucket, &directory, "")
            .try_for_each_concurrent(PARALLEL_REQUESTS, |(name, _)| delete(format!("{directory}{name}")))
            .await?;
        // A hierarchical namespace keeps an empty directory.
        delete(directory).await
    }

    /// Removes the parts that a crash left, or that arrived after their upload had ended.
    pub async fn remove_orphaned_parts(&self, bucket: &str) -> Result<()> {
        let mut directories = self.below(bucket, "parts/", "/");
        while let Some((directory, _)) = directories.try_next().await? {
            let Some(id) = directory.strip_suffix('/') else {
                continue;
            };
            let manifest = self.name(bucket, &format!("uploads/{id}"))?;
            if optional(self.store.head(&manifest).await)?.is_none() {
                self.remove(bucket, id).await?;
            }
        }
        Ok(())
    }

    /// The entries of one of our directories, named from there.
    fn below<'a>(&'a self, bucket: &'a str, directory: &str, delimiter: &'a str) -> BoxStream<'a, Result<Entry>> {
        let first = Page::of(&format!("{}/{directory}", self.directory), "");
        let pages = stream::try_unfold(Some(first), move |page| self.next_page(bucket, delimiter, page));
        pages
            .map_ok(|entries| stream::iter(entries).map(Ok))
            .try_flatten()
            .boxed()
    }

    async fn next_page(
        &self,
        bucket: &str,
        delimiter: &str,
        page: Option<Page>,
    ) -> Result<Option<(Vec<Entry>, Option<Page>)>> {
        let Some(mut page) = page else { return Ok(None) };
        page.delimiter = delimiter.to_owned();
        let mut page = self.store.list(bucket, page).await?;
        for (key, _) in &mut page.entries {
            key.drain(..page.prefix.len());
        }
        let next = page.is_truncated.then(|| Page::of(&page.prefix, &page.after));
        Ok(Some((page.entries, next)))
    }
}
