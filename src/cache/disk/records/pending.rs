//! The records as readers see them: the changes that wait for the writer, over what foyer has.
//!
//! foyer goes on serving a deleted value, or the older of two, while it writes. So a change stays here until it is stored.

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;

use super::ring::Store;
use crate::cache::disk::index::Priority;

/// If the disk is so far behind, all that it has is given up: a removal is never dropped.
const MAX_REMOVALS: usize = 1 << 17;

#[derive(Clone)]
pub struct Change {
    pub key: u64,
    /// Empty for a removal.
    pub value: Bytes,
    pub priority: Priority,
    serial: u64,
}

pub enum Lookup {
    Absent,
    Queued(Bytes),
    Stored(Store),
}

#[derive(Default)]
pub struct Records(RwLock<State>);

#[derive(Default)]
struct State {
    changes: HashMap<u64, Change>,
    /// The keys whose change is a removal.
    removals: HashSet<u64>,
    last_serial: u64,
    /// `None` while foyer is not open, when the files may hold any key.
    store: Option<Store>,
    /// What the files hold counts as removed, and the writer has to delete them.
    is_void: bool,
}

impl State {
    fn insert(&mut self, key: u64, value: Bytes, priority: Priority) {
        self.last_serial += 1;
        let serial = self.last_serial;
        self.changes.insert(
            key,
            Change {
                key,
                value,
                priority,
                serial,
            },
        );
    }

    fn remove(&mut self, key: u64) {
        if self.is_void {
            self.changes.remove(&key);
            return;
        }
        self.insert(key, Bytes::new(), Priority::Normal);
        self.removals.insert(key);
        if self.removals.len() > MAX_REMOVALS {
            self.make_void();
        }
    }

    fn make_void(&mut self) {
        self.is_void = true;
        self.store = None;
        for key in std::mem::take(&mut self.removals) {
            self.changes.remove(&key);
        }
    }

    fn may_be_stored(&self, key: u64) -> bool {
        self.store.as_ref().is_none_or(|store| store.contains(key))
    }

    fn is_latest(&self, change: &Change) -> bool {
        self.changes
            .get(&change.key)
            .is_some_and(|latest| latest.serial == change.serial)
    }
}

impl Records {
    /// False if `enqueue`, which tells the writer, refuses.
    pub fn put(&self, key: u64, value: Bytes, priority: Priority, enqueue: impl FnOnce() -> bool) -> bool {
        let mut state = self.0.write();
        if !enqueue() {
            return false;
        }
        state.removals.remove(&key);
        state.insert(key, value, priority);
        true
    }

    /// False if there was nothing to remove.
    pub fn remove(&self, key: u64) -> bool {
        let mut state = self.0.write();
        let may_exist = state.changes.contains_key(&key) || state.may_be_stored(key);
        if may_exist {
            state.remove(key);
        }
        may_exist
    }

    /// Gives up a stored value that could not be read, but not a newer one that waits.
    pub fn remove_stored(&self, key: u64) {
        let mut state = self.0.write();
        if !state.changes.contains_key(&key) {
            state.remove(key);
        }
    }

    pub fn remove_all_stored(&self) {
        self.0.write().make_void();
    }

    pub fn find(&self, key: u64) -> Lookup {
        let state = self.0.read();
        match (state.changes.get(&key), &state.store) {
            (Some(change), _) if change.value.is_empty() => Lookup::Absent,
            (Some(change), _) => Lookup::Queued(change.value.clone()),
            (None, Some(store)) if store.contains(key) => Lookup::Stored(store.clone()),
            (None, _) => Lookup::Absent,
        }
    }

    /// All removals, and then the values that wait under `keys`.
    pub fn changes(&self, keys: &[u64]) -> Vec<Change> {
        let state = self.0.read();
        let mut seen = HashSet::default();
        let keys = state.removals.iter().chain(keys).filter(|key| seen.insert(**key));
        keys.filter_map(|key| state.changes.get(key).cloned()).collect()
    }

    /// The files agree with this change.
    pub fn finish(&self, change: &Change) {
        let mut state = self.0.write();
        if state.is_latest(change) {
            state.changes.remove(&change.key);
            state.removals.remove(&change.key);
        }
        if state.removals.is_empty() {
            state.removals.shrink_to(64);
        }
    }

    /// A value that cannot be written becomes a removal of the older one, which waits until the disk works.
    pub fn abandon(&self, change: &Change) {
        let mut state = self.0.write();
        if state.is_latest(change) {
            state.remove(change.key);
        }
    }

    pub fn has_removals(&self) -> bool {
        !self.0.read().removals.is_empty()
    }

    pub fn is_void(&self) -> bool {
        self.0.read().is_void
    }

    /// The files have been deleted.
    pub fn end_void(&self) {
        self.0.write().is_void = false;
    }

    pub fn set_store(&self, store: Option<Store>) {
        let mut state = self.0.write();
        if !state.is_void {
            state.store = store;
        }
    }
}
