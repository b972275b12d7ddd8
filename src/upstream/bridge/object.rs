//! Objects as stores and operations hand them to each other.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use super::metadata::{Checksum, Metadata};
use crate::s3::Error;

/// The directory that holds the bridge's own objects. Clients can neither list nor name it, at any depth.
pub const INTERNAL_DIRECTORY: &str = ".nearside";

pub fn is_internal(key: &str) -> bool {
    key.split('/')
        .any(|segment| segment.eq_ignore_ascii_case(INTERNAL_DIRECTORY))
}

/// What a listing says of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// Without quotes.
    pub etag: String,
    pub size: u64,
    pub modified: SystemTime,
    /// Its bytes cannot be read until it is restored.
    pub is_archived: bool,
}

impl Summary {
    pub fn new(etag: String, size: u64, modified: SystemTime) -> Self {
        Self {
            etag,
            size,
            modified,
            is_archived: false,
        }
    }

    pub fn storage_class(&self) -> &'static str {
        if self.is_archived { "GLACIER" } else { "STANDARD" }
    }
}

#[derive(Clone, Debug)]
pub struct Object {
    pub summary: Summary,
    pub metadata: Metadata,
    /// The customer-managed key that the store encrypts it with.
    pub kms_key: Option<String>,
    /// For how many seconds a cache in front of the store has held this answer.
    pub age: u64,
    /// Names this version to the store's own copy, if the store can copy it.
    pub copy_id: Option<String>,
}

impl Object {
    pub fn new(summary: Summary, metadata: Metadata) -> Self {
        Self {
            summary,
            metadata,
            kms_key: None,
            age: 0,
            copy_id: None,
        }
    }
}

/// Set before a body gives out its last byte, if the body has a checksum.
pub type PendingChecksum = Arc<OnceLock<Checksum>>;

/// A write, but for its bytes.
#[derive(Clone, Debug, Default)]
pub struct NewObject {
    pub size: u64,
    pub metadata: Metadata,
    /// Stands in for the MD5 of the bytes, where the store has no ETags of its own.
    pub etag: Option<String>,
    pub condition: Condition,
    pub checksum: PendingChecksum,
}

impl NewObject {
    pub fn of_size(size: u64) -> Self {
        Self {
            size,
            ..Self::default()
        }
    }

    /// The metadata to keep, once the body has ended.
    pub fn final_metadata(&self) -> Metadata {
        Metadata {
            checksum: self.checksum.get().or(self.metadata.checksum.as_ref()).cloned(),
            ..self.metadata.clone()
        }
    }
}

#[derive(Debug)]
pub struct Written {
    pub etag: String,
    /// `None` if the store did not say.
    pub modified: Option<SystemTime>,
    pub kms_key: Option<String>,
}

impl From<&Object> for Written {
    fn from(object: &Object) -> Self {
        Self {
            etag: object.summary.etag.clone(),
            modified: Some(object.summary.modified),
            kms_key: object.kms_key.clone(),
        }
    }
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
    pub fn check(&self, current_etag: Option<&str>) -> Result<(), Error> {
        match (self, current_etag) {
            (Self::Absent, Some(_)) => Err(Error::precondition_failed()),
            (Self::Present | Self::Matches(_), None) => Err(Error::no_such_key()),
            (Self::Matches(wanted), Some(etag)) if wanted != etag => Err(Error::precondition_failed()),
            _ => Ok(()),
        }
    }
}
