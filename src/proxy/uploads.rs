//! The multipart uploads under way, and the cached bytes of their parts.

use std::time::Duration;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use crate::cache::Piece;
use crate::s3::xml::Element;
use crate::s3::{Name, Request};

/// Of uploads and parts alike, by the bytes of their names: about 20,000 parts.
const WEIGHT: u64 = 12 << 20;
const OVERHEAD: usize = 512;
const TIME_TO_IDLE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct UploadId(String, String);

impl UploadId {
    pub fn new(name: Name, id: &str) -> Self {
        Self(name.as_str().to_owned(), id.to_owned())
    }

    pub fn of(request: &Request) -> Self {
        Self::new(request.name.clone(), request.query.get("uploadId").unwrap_or_default())
    }

    fn weight(&self) -> u32 {
        (OVERHEAD + self.0.len() + self.1.len()) as u32
    }
}

/// A part that was sent twice has two ETags, and the completion names the one that counts.
type PartId = (UploadId, u32, String);

pub struct Uploads {
    /// Those whose parts may be kept, and whether they are under a KMS key.
    begun: Cache<UploadId, bool>,
    parts: Cache<PartId, Piece>,
}

impl Default for Uploads {
    fn default() -> Self {
        let begun = Cache::builder()
            .max_capacity(WEIGHT / 8)
            .weigher(|id: &UploadId, _| id.weight());
        let parts = Cache::builder()
            .max_capacity(WEIGHT)
            .weigher(|(id, ..): &PartId, _| id.weight());
        Self {
            begun: begun
                .eviction_policy(EvictionPolicy::lru())
                .time_to_idle(TIME_TO_IDLE)
                .build(),
            parts: parts
                .eviction_policy(EvictionPolicy::lru())
                .time_to_idle(TIME_TO_IDLE)
                .build(),
        }
    }
}

impl Uploads {
    pub fn begin(&self, id: UploadId, is_under_kms: bool) {
        self.begun.insert(id, is_under_kms);
    }

    /// `None` for an upload whose parts are not kept.
    pub fn is_under_kms(&self, id: &UploadId) -> Option<bool> {
        self.begun.get(id)
    }

    pub fn add_part(&self, id: UploadId, number: u32, etag: &str, part: Piece) {
        self.parts.insert((id, number, etag.trim_matches('"').to_owned()), part);
    }

    /// The parts that a completion lists, if all of them went through this proxy.
    pub fn parts(&self, id: &UploadId, completion: &Element) -> Option<Vec<Piece>> {
        self.begun.get(id)?;
        let mut pieces = Vec::new();
        let mut previous = 0;
        for part in &completion.children {
            let number = part.text_of("PartNumber")?.trim().parse().ok()?;
            // A store that takes any other form may read it in its own way.
            if part.name != "Part"
                || number <= previous
                || part.all("ETag").count() + part.all("PartNumber").count() != 2
            {
                return None;
            }
            let etag = part.text_of("ETag")?.trim().trim_matches('"');
            pieces.push(self.parts.remove(&(id.clone(), number, etag.to_owned()))?);
            previous = number;
        }
        Some(pieces)
    }
}
