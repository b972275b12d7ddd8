//! The blocks of one version that are in memory or on their way. They never overlap, and are never wrong.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};

use crate::cache::base::address::ContentId;
use crate::cache::base::budget::{Budget, Lease, Use};
use crate::cache::base::span::{self, Span};
use crate::cache::blocks::block::{Block, Pending, Progress};

/// The struct, its first tree node and its place in the registry.
const WEIGHT: u64 = 480;

#[derive(Clone, Debug)]
pub enum Slot {
    Here(Arc<Block>),
    Coming(Arc<Pending>),
}

impl Slot {
    pub fn span(&self) -> Span {
        match self {
            Self::Here(block) => block.span(),
            Self::Coming(pending) => pending.span.clone(),
        }
    }
}

type Slots = BTreeMap<u64, Slot>;

#[derive(Debug)]
pub struct BlockMap {
    pub id: ContentId,
    pub size: u64,
    /// By where each ends, so that one search finds the slot that holds an offset.
    slots: RwLock<Slots>,
    is_retired: AtomicBool,
    registry: Weak<Registry>,
    _charge: Lease,
}

fn overlapping<'a>(slots: &'a Slots, span: &Span) -> impl Iterator<Item = &'a Slot> + use<'a> {
    let (mut is_through, end) = (span.is_empty(), span.end);
    // Neither the search nor the walk looks further than it must, since each node is a cache miss for a hit.
    slots
        .range(span.start + 1..=end.max(span.start + 1).next_multiple_of(span::BLOCK))
        .map_while(move |(slot_end, slot)| {
            let was_through = std::mem::replace(&mut is_through, *slot_end >= end);
            (!was_through && slot.span().start < end).then_some(slot)
        })
}

impl BlockMap {
    pub fn slot_at(&self, offset: u64) -> Option<Slot> {
        overlapping(&self.slots.read(), &(offset..offset + 1)).next().cloned()
    }

    pub fn slots_in(&self, span: &Span) -> Vec<Slot> {
        overlapping(&self.slots.read(), span).cloned().collect()
    }

    /// The parts of `span` that are neither here nor coming.
    pub fn gaps(&self, span: &Span) -> Vec<Span> {
        span::gaps(span, overlapping(&self.slots.read(), span).map(Slot::span))
    }

    /// Promises the gaps of `span` to one fetch. With `one_run`, stops where the first gap does.
    pub fn claim(&self, span: &Span, one_run: bool, progress: &Arc<Progress>) -> Vec<Arc<Pending>> {
        let mut slots = self.slots.write();
        let gaps = span::gaps(span, overlapping(&slots, span).map(Slot::span));
        let blocks = gaps
            .into_iter()
            .take(if one_run { 1 } else { usize::MAX })
            .flat_map(span::blocks);
        let claimed: Vec<_> = blocks
            .map(|span| {
                Arc::new(Pending {
                    span,
                    progress: progress.clone(),
                    landed: OnceLock::new(),
                })
            })
            .collect();
        slots.extend(
            claimed
                .iter()
                .map(|pending| (pending.span.end, Slot::Coming(pending.clone()))),
        );
        claimed
    }

    /// Keeps the promise of `pending`.
    pub fn fulfil(&self, pending: &Pending, block: &Arc<Block>) {
        self.slots.write().insert(pending.span.end, Slot::Here(block.clone()));
        let _ = pending.landed.set(block.clone());
    }

    /// Adds a block that nobody claimed, unless something is in its way.
    pub fn offer(&self, block: &Arc<Block>) -> bool {
        let mut slots = self.slots.write();
        let is_free = overlapping(&slots, &block.span()).next().is_none();
        is_free && slots.insert(block.span().end, Slot::Here(block.clone())).is_none()
    }

    /// Empties a slot. Only its owner may: the fetch that claimed it, or the policy that holds its block.
    pub fn vacate(&self, span: &Span) {
        self.slots.write().remove(&span.end);
    }

    /// Whether another version has taken its name. Reads under way go on, but its blocks are the first to be evicted.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }
}

impl Drop for BlockMap {
    fn drop(&mut self) {
        let Some(registry) = self.registry.upgrade() else {
            return;
        };
        let mut contents = registry.contents.lock();
        if contents
            .get(&self.id.name)
            .is_some_and(|known| std::ptr::eq(known.as_ptr(), self))
        {
            contents.remove(&self.id.name);
        }
    }
}

/// Finds the blocks of a name again after the catalog has forgotten it. Holds one version of each.
#[derive(Debug, Default)]
pub struct Registry {
    contents: Mutex<HashMap<u64, Weak<BlockMap>, foldhash::fast::RandomState>>,
}

impl Registry {
    pub fn get(&self, name: u64) -> Option<Arc<BlockMap>> {
        self.contents.lock().get(&name)?.upgrade()
    }

    /// The content of a version. One that `is_current` retires its predecessor; an outdated one displaces nothing.
    pub fn open(self: &Arc<Self>, id: ContentId, size: u64, is_current: bool, budget: &Arc<Budget>) -> Arc<BlockMap> {
        // Declared before the guard: dropping a content takes the lock.
        let known;
        let mut contents = self.contents.lock();
        known = contents.get(&id.name).and_then(Weak::upgrade);
        if let Some(same) = known.as_ref().filter(|known| known.id == id) {
            return same.clone();
        }
        let takes_the_name = is_current || known.is_none();
        let content = Arc::new(BlockMap {
            id,
            size,
            slots: RwLock::default(),
            is_retired: AtomicBool::new(!takes_the_name),
            registry: Arc::downgrade(self),
            _charge: budget.charge(Use::Catalog, WEIGHT),
        });
        if takes_the_name {
            known.iter().for_each(|old| old.is_retired.store(true, Relaxed));
            contents.insert(id.name, Arc::downgrade(&content));
        }
        content
    }

    pub fn retire(&self, name: u64) {
        let known = self.contents.lock().remove(&name);
        if let Some(content) = known.and_then(|known| known.upgrade()) {
            content.is_retired.store(true, Relaxed);
        }
    }
}
