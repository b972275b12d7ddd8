//! A write in progress: nothing is relied on under its name, nor any listing that covers it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::HeaderMap;
use http::header::ETAG;

use super::name_ref::NameRef;
use crate::cache::base::span;
use crate::cache::blocks::block::{Owner, Source};
use crate::cache::blocks::map::BlockMap;
use crate::cache::tiers::upload::UploadCopy;
use crate::s3::{self, Version};

/// How long after its outcome was lost a write is taken to be able to land.
const LINGER: Duration = Duration::from_secs(300);

/// Dropped without a verdict, it counts as a write that may still land.
pub struct Fence {
    name: NameRef,
    may_still_land: bool,
}

impl Fence {
    pub fn new(name: NameRef) -> Self {
        name.cache().catalog.fences().begin_write(name.name());
        name.update(|state| state.begin_write());
        Self {
            name,
            may_still_land: true,
        }
    }

    /// The upstream has answered, or cannot have acted.
    pub fn finish(mut self) {
        self.may_still_land = false;
    }

    /// The write replaced or removed the object's bytes.
    pub fn retire_bytes(&self) {
        self.name.update(|state| self.name.retire_bytes(state, None));
    }

    /// Keeps what the write stored, as the version that its `reply` names. The next read still asks which is current.
    pub fn keep_bytes(&self, copy: &UploadCopy, reply: &HeaderMap) -> Option<()> {
        let version = Version::new(s3::header(reply, ETAG)?, copy.size)?;
        let blocks = copy.finish()?;
        let holder = Arc::downgrade(&self.name.entry);
        let map = BlockMap::new(self.name.content_id(&version), version.size, holder);
        map.is_memory_only
            .store(s3::is_under_kms(reply) && !self.name.cache().disk_is_encrypted, Relaxed);
        self.name.update(|state| state.replace_blocks(Some(map.clone())));
        let tiers = self.name.tiers();
        for (span, data) in span::blocks(0..version.size).zip(blocks) {
            let block = tiers.offer(&map, span.start, data, Source::Memory, Owner::Maker);
            tiers.persist(&map, &block);
        }
        Some(())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let cache = self.name.cache();
        let now = cache.time.mark();
        let lands_until = if self.may_still_land { now.after(LINGER) } else { now };
        self.name.update(|state| state.end_write(now, lands_until));
        cache.catalog.fences().end_write(self.name.name(), lands_until);
    }
}
