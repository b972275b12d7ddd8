//! Notices that an answer differs from the last one to the same question.
//!
//! The cache notices changes too, and an event passes those on in `Evidence::has_changed_outside`. It alone sees what
//! a prefetch or a background revalidation found, and a rewrite that kept the ETag. But it can only compare with a
//! head that it still holds. So this table covers the rest: listings, a 404 that became an object, objects that are
//! relayed uncached, and names that the catalog has evicted. It also tells a repeated answer from a first one.
//! `explain` treats a directory as changed if either says so.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::quality::RandomState;

use crate::s3::{Listed, Listing, Name, Query};

const SLOTS: usize = 1 << 17;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Seen {
    #[default]
    First,
    Same,
    Changed,
    /// An object that was missing is there, or a listing differs.
    Appeared,
}

/// A direct-mapped table of fingerprints: half of a slot is the question's, and half the answer's. A question that
/// has lost its slot counts as new.
pub struct Versions {
    slots: Box<[AtomicU64]>,
    hasher: RandomState,
}

impl Default for Versions {
    fn default() -> Self {
        Self {
            slots: (0..SLOTS).map(|_| AtomicU64::new(0)).collect(),
            hasher: RandomState::default(),
        }
    }
}

impl Versions {
    /// `etag` is `None` if there is no such object.
    pub fn observe_object(&self, name: &Name, etag: Option<&str>) -> Seen {
        let has_appeared = self.has_appeared(name, etag);
        let seen = self.observe(name.as_str(), etag);
        if has_appeared { Seen::Appeared } else { seen }
    }

    pub fn observe_listing(&self, prefix: &Name, query: &Query, page: &Listing) -> Seen {
        let question = (prefix.as_str(), Vec::from_iter(query.iter()));
        let objects = Vec::from_iter(page.objects.iter().map(|each| (each.name.as_str(), &each.version)));
        self.observe(question, (objects, &page.directories))
    }

    /// The objects that `page` lists with another ETag than a read last showed.
    pub fn changed_objects<'a>(&self, page: &'a Listing) -> impl Iterator<Item = &'a Name> {
        let has_changed = |listed: &&Listed| match &listed.version {
            Some(version) => {
                let etag = Some(&*version.etag);
                self.peek(listed.name.as_str(), etag) == Seen::Changed && !self.has_appeared(&listed.name, etag)
            }
            None => false,
        };
        page.objects.iter().filter(has_changed).map(|listed| &listed.name)
    }

    fn has_appeared(&self, name: &Name, etag: Option<&str>) -> bool {
        etag.is_some() && self.peek(name.as_str(), None::<&str>) == Seen::Same
    }

    fn observe(&self, question: impl Hash, answer: impl Hash) -> Seen {
        let (slot, fingerprint) = self.slot(question, answer);
        compare(slot.swap(fingerprint, Relaxed), fingerprint)
    }

    /// Like [`Self::observe`], but the answer is not remembered.
    fn peek(&self, question: impl Hash, answer: impl Hash) -> Seen {
        let (slot, fingerprint) = self.slot(question, answer);
        compare(slot.load(Relaxed), fingerprint)
    }

    fn slot(&self, question: impl Hash, answer: impl Hash) -> (&AtomicU64, u64) {
        let question = self.hasher.hash_one(question);
        let fingerprint = question >> 32 << 32 | self.hasher.hash_one(answer) >> 32;
        (&self.slots[question as usize % SLOTS], fingerprint)
    }
}

fn compare(earlier: u64, fingerprint: u64) -> Seen {
    if earlier == fingerprint {
        Seen::Same
    } else if earlier >> 32 == fingerprint >> 32 {
        Seen::Changed
    } else {
        Seen::First
    }
}
