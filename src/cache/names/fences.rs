//! What writes and invalidations mean for things that have no entry in the catalog: evicted names, and listings.
//!
//! A fixed table, by hash. Two names that share a slot only cost each other a request.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::cache::base::time::{Moment, SharedMoment};
use crate::s3::Name;

const MEMORY_PER_SLOT: u64 = 16 << 10;

#[derive(Debug, Default)]
pub struct Slot {
    writers: AtomicU32,
    /// When the last write ended, or until when one whose outcome was lost may land.
    pub written_until: SharedMoment,
    /// The latest barrier of any name here.
    pub barrier: SharedMoment,
}

impl Slot {
    /// When the last write ended; `None` while one may still land.
    pub fn quiet_since(&self, now: Moment) -> Option<Moment> {
        // In this order, since a write that ends sets the moment before it leaves.
        let has_writers = self.writers.load(SeqCst) > 0;
        let written_until = self.written_until.load();
        (!has_writers && written_until < now).then_some(written_until)
    }
}

#[derive(Debug)]
pub struct Fences {
    slots: Box<[Slot]>,
    hasher: foldhash::fast::RandomState,
}

impl Fences {
    pub fn new(memory: u64) -> Self {
        let count = (memory / MEMORY_PER_SLOT).clamp(1 << 10, 1 << 16);
        Self {
            slots: (0..count).map(|_| Slot::default()).collect(),
            hasher: Default::default(),
        }
    }

    /// Of an object's name, or of a directory with all that is under it.
    pub fn slot(&self, name: &str) -> &Slot {
        &self.slots[self.hasher.hash_one(name) as usize % self.slots.len()]
    }

    pub fn begin_write(&self, name: &Name) {
        for slot in self.covering(name) {
            slot.writers.fetch_add(1, SeqCst);
        }
    }

    pub fn end_write(&self, name: &Name, written_until: Moment) {
        for slot in self.covering(name) {
            slot.written_until.advance(written_until);
            slot.writers.fetch_sub(1, SeqCst);
        }
    }

    fn covering(&self, name: &Name) -> impl Iterator<Item = &Slot> {
        let name = name.as_str();
        let directories = name.match_indices('/').map(|(slash, _)| &name[..=slash]);
        directories.chain([name]).map(|each| self.slot(each))
    }
}
