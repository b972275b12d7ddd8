//! The bounded table of names.
//!
//! An entry is never evicted while anyone holds it, so a write's fence and a look-up always meet in the same one.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashTable;
use parking_lot::RwLock;

use crate::cache::base::budget::{Budget, Use};
use crate::cache::names::state::{Entry, State, Writes};
use crate::s3::Name;

const SHARDS: usize = 64;
/// The work that one insertion does at most to make room.
const EVICTION_STEPS: usize = 64;
/// How many entries it looks over otherwise. So one in this many may be a name that has no object.
const TIDYING_STEPS: usize = 8;
/// An entry's places in the table and the queue, and the allocator's rounding.
const OVERHEAD: usize = 96;

#[derive(Default)]
struct Shard {
    table: HashTable<Arc<Entry>>,
    /// Second-chance eviction: a used entry goes round again.
    queue: VecDeque<Arc<Entry>>,
    /// What evicted entries knew of writes. New entries inherit it, which is safe and costs a few more look-ups.
    evicted: Writes,
}

/// On a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded(RwLock<Shard>);

pub struct Catalog {
    shards: [Padded; SHARDS],
    hasher: foldhash::fast::RandomState,
    budget: Arc<Budget>,
}

impl Catalog {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self {
            shards: std::array::from_fn(|_| Padded::default()),
            hasher: Default::default(),
            budget,
        }
    }

    pub fn get(&self, name: &Name) -> Option<Arc<Entry>> {
        let (hash, shard) = self.place(name);
        let entry = shard.read().table.find(hash, |entry| entry.name == *name)?.clone();
        if !entry.was_used.load(Relaxed) {
            entry.was_used.store(true, Relaxed);
        }
        Some(entry)
    }

    pub fn entry(&self, name: &Name) -> Arc<Entry> {
        self.get(name).unwrap_or_else(|| self.insert(name))
    }

    /// Calls `visit` for each entry whose name starts with `prefix`.
    pub fn for_each(&self, prefix: &str, mut visit: impl FnMut(&Entry)) {
        for shard in &self.shards {
            let shard = shard.0.read();
            shard
                .queue
                .iter()
                .filter(|entry| entry.name.as_str().starts_with(prefix))
                .for_each(|entry| visit(entry));
        }
    }

    fn place(&self, name: &Name) -> (u64, &RwLock<Shard>) {
        let hash = self.hasher.hash_one(name.as_str());
        // The table itself uses the lowest and the highest bits.
        (hash, &self.shards[(hash >> 40) as usize % SHARDS].0)
    }

    fn insert(&self, name: &Name) -> Arc<Entry> {
        let (hash, shard) = self.place(name);
        let mut shard = shard.write();
        if let Some(entry) = shard.table.find(hash, |entry| entry.name == *name) {
            return entry.clone();
        }
        self.make_room(&mut shard);
        let weight = size_of::<Entry>() + name.as_str().len() + OVERHEAD;
        let entry = Arc::new(Entry {
            name: name.clone(),
            state: RwLock::new(State::new(shard.evicted)),
            was_used: AtomicBool::new(false),
            followed_until: Default::default(),
            _charge: self.budget.charge(Use::Catalog, weight as u64),
        });
        shard
            .table
            .insert_unique(hash, entry.clone(), |entry| self.hasher.hash_one(entry.name.as_str()));
        shard.queue.push_back(entry.clone());
        entry
    }

    /// Names and heads may take two thirds of the memory, as very small objects need. Writes and 404s leave names with
    /// no head, which go much sooner.
    fn make_room(&self, shard: &mut Shard) {
        for step in 0..EVICTION_STEPS.min(shard.queue.len()) {
            let (used, capacity) = (self.budget.used(Use::Catalog), self.budget.capacity());
            let is_full = used > capacity / 3 * 2;
            if !is_full && (used <= capacity / 32 || step >= TIDYING_STEPS) {
                return;
            }
            let Some(oldest) = shard.queue.pop_front() else { return };
            let stays = match Arc::strong_count(&oldest) > 2 {
                true => true,
                false if is_full => oldest.was_used.swap(false, Relaxed) && step < EVICTION_STEPS / 2,
                false => !oldest.state.read().is_blank(),
            };
            if stays {
                shard.queue.push_back(oldest);
                continue;
            }
            shard.evicted.merge(oldest.state.read().writes);
            if let Ok(place) = shard
                .table
                .find_entry(self.place(&oldest.name).0, |entry| Arc::ptr_eq(entry, &oldest))
            {
                place.remove();
            }
        }
    }
}
