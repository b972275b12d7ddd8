//! The region of each bucket, as far as the store has shown it.

use std::collections::HashMap;
use std::sync::Arc;

use http::StatusCode;
use parking_lot::RwLock;

use crate::s3::Operation;

/// Clients choose the names. Starting over costs one request for each bucket.
const MOST_BUCKETS: usize = 4096;

#[derive(Default)]
pub struct Regions(RwLock<HashMap<Box<str>, Arc<str>>>);

impl Regions {
    pub fn get(&self, bucket: &str) -> Option<Arc<str>> {
        self.0.read().get(bucket).cloned()
    }

    pub fn remember(&self, bucket: &str, region: Arc<str>) {
        let mut known = self.0.write();
        if known.len() >= MOST_BUCKETS {
            known.clear();
        }
        known.insert(bucket.into(), region);
    }

    /// Takes note of an answer that did not dispute `region`.
    pub fn learn(&self, operation: Operation, bucket: &str, status: StatusCode, region: Arc<str>) {
        if matches!(operation, Operation::CreateBucket | Operation::DeleteBucket) {
            self.0.write().remove(bucket);
        // Every region answers GetBucketLocation.
        } else if status.is_success() && operation != Operation::GetBucketLocation && self.get(bucket).is_none() {
            self.remember(bucket, region);
        }
    }
}
