//! What the bridge needs of a store. Everything else that S3 offers is built on these few calls.

use std::collections::BTreeMap;
use std::time::SystemTime;

use async_trait::async_trait;
use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::page::Page;
use crate::s3::{Body, ByteRange, Error, Name};
use crate::upstream::Failure;

pub type Result<T> = std::result::Result<T, Failure>;

/// The folder that holds the bridge's own objects. Clients can neither list nor name it, at any depth.
pub const OWN_FOLDER: &str = ".nearside";
/// How much of an object one piece of a body holds.
pub const PIECE: usize = 256 << 10;

#[async_trait]
pub trait Store: Send + Sync {
    /// Names and creation times, in any order.
    async fn buckets(&self) -> Result<Vec<(String, SystemTime)>>;
    async fn check_bucket(&self, bucket: &str) -> Result<()>;
    async fn create_bucket(&self, bucket: &str) -> Result<()>;
    /// Refuses a bucket that holds a client's object.
    async fn delete_bucket(&self, bucket: &str) -> Result<()>;

    /// Refuses a key that this store could never hold.
    fn check_key(&self, key: &str) -> std::result::Result<(), Error>;
    async fn head(&self, name: &Name) -> Result<Object>;
    /// The body holds what `range` selects of that very version, which may be nothing, or ends in an error.
    async fn read(&self, name: &Name, range: Option<ByteRange>) -> Result<(Object, Body)>;
    /// Commits at once or not at all, and only if the body ends cleanly and the condition holds at that moment.
    async fn write(&self, name: &Name, draft: Draft, body: Body) -> Result<Written>;
    /// An absent object is no error, unless the condition needs one.
    async fn delete(&self, name: &Name, condition: &Condition) -> Result<()>;
    /// Offers keys to `page` in the order of their bytes, until it is full.
    async fn list(&self, bucket: &str, page: Page) -> Result<Page>;

    /// Refuses what this store cannot keep with an object.
    fn check_description(&self, _description: &Description) -> Result<()> {
        Ok(())
    }
    async fn set_tags(&self, name: &Name, tags: Tags) -> Result<()>;

    /// Removes what crashes and other programs have left behind.
    async fn tidy(&self, _bucket: &str) -> Result<()> {
        Ok(())
    }
}

pub type Tags = BTreeMap<String, String>;

/// What is kept beside an object's bytes. Its JSON is part of the stored format: see `docs/stores.md`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    /// Content headers and `x-amz-meta-*`, by their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub tags: Tags,
    /// The parts that it was uploaded in, as runs of (size, count).
    pub parts: Vec<(u64, u16)>,
}

/// What a listing says of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// Without quotes.
    pub etag: String,
    pub size: u64,
    pub modified: SystemTime,
}

#[derive(Clone, Debug)]
pub struct Object {
    pub summary: Summary,
    pub description: Description,
}

/// A write, but for its bytes.
#[derive(Debug, Default)]
pub struct Draft {
    pub size: u64,
    pub description: Description,
    /// Stands in for the MD5 of the bytes, where the store has no ETags of its own.
    pub etag: Option<String>,
    pub condition: Condition,
}

#[derive(Debug)]
pub struct Written {
    pub etag: String,
    /// `None` if the store did not say.
    pub modified: Option<SystemTime>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Always,
    Absent,
    Present,
    /// An ETag, without quotes.
    Matches(String),
}

impl Condition {
    pub fn check(&self, current_etag: Option<&str>) -> std::result::Result<(), Error> {
        match (self, current_etag) {
            (Self::Absent, Some(_)) => Err(Error::precondition_failed()),
            (Self::Present | Self::Matches(_), None) => Err(Error::no_such_key()),
            (Self::Matches(wanted), Some(etag)) if wanted != etag => Err(Error::precondition_failed()),
            _ => Ok(()),
        }
    }
}

pub fn is_own(key: &str) -> bool {
    key.split('/').any(|segment| segment.eq_ignore_ascii_case(OWN_FOLDER))
}

pub fn is_missing_key(failure: &Failure) -> bool {
    failure.error.code == "NoSuchKey"
}

pub fn unfit_key(why: &str) -> Error {
    Error::invalid_argument(format!("This store cannot hold the key: {why}."))
}

pub fn no_such_bucket() -> Error {
    Error::no_such_bucket("The specified bucket does not exist.")
}

pub fn bucket_not_empty() -> Error {
    Error::new(StatusCode::CONFLICT, "BucketNotEmpty", "The bucket is not empty.")
}
