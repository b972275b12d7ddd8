//! What is known about one name. This is the only part of the cache that can go stale.
//!
//! Answers overtake each other and overlap with writes, so each is judged by when its request was *sent*: the upstream
//! cannot have looked earlier than that.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::RwLock;

use crate::cache::base::budget::Lease;
use crate::cache::base::time::{Moment, SharedMoment};
use crate::cache::blocks::map::BlockMap;
use crate::cache::fetch::lookup::Lookup;
use crate::cache::fetch::origin::Terms;
use crate::cache::names::rules::Limits;
use crate::s3::{Head, Name};

/// How long after its outcome was lost a write is taken to be able to land.
const LINGER: Duration = Duration::from_secs(300);

/// A version of an object, as a request on certain terms saw it.
#[derive(Debug)]
pub struct CachedHead {
    pub head: Head,
    pub content: Arc<BlockMap>,
    pub terms: Terms,
    pub learned: Moment,
    pub _charge: Lease,
}

#[derive(Debug)]
pub struct Entry {
    pub name: Name,
    pub state: RwLock<State>,
    /// For the catalog's eviction.
    pub was_used: AtomicBool,
    pub followed_until: SharedMoment,
    pub _charge: Lease,
}

#[derive(Debug, Default)]
pub struct State {
    pub known: Option<Arc<CachedHead>>,
    is_unverified: bool,
    /// `known` was the current version at or after this moment.
    confirmed: Option<Moment>,
    /// When the latest answer that named `known` arrived.
    heard: Moment,
    /// Requests sent before this moment confirm nothing.
    barrier: Moment,
    pub writes: Writes,
    writers: u32,
    /// A suffix read is excused from `max_age` while the object was named to a client after the last one.
    named: Moment,
    suffix_read: Moment,
    pub is_uncacheable: bool,
    pub lookups: Vec<Arc<Lookup>>,
    /// No reconfirmation in the background starts before this, so a failing one is not repeated by every hit.
    pub next_refresh: Moment,
    /// The rules' verdict, and which rules gave it.
    pub limits: Option<(u64, Limits)>,
}

/// What must outlive an entry's eviction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Writes {
    /// When the name was last written through the proxy, or found changed.
    pub changed: Moment,
    /// Until when a write whose outcome was lost may land.
    pub fenced_until: Moment,
}

impl Writes {
    pub fn merge(&mut self, other: Self) {
        *self = Self {
            changed: self.changed.max(other.changed),
            fenced_until: self.fenced_until.max(other.fenced_until),
        };
    }
}

/// When a request was sent, and when its answer arrived.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub sent: Moment,
    pub answered: Moment,
    /// The answer was true at or after this: earlier than `sent` if it came from a cache further up.
    pub true_at: Moment,
}

impl State {
    pub fn new(writes: Writes) -> Self {
        Self {
            writes,
            ..Self::default()
        }
    }

    /// The version and its confirmation, if there is one on these terms.
    pub fn confirmed(&self, terms: &Terms) -> Option<(&Arc<CachedHead>, Moment)> {
        self.known
            .as_ref()
            .filter(|known| known.terms == *terms)
            .zip(self.confirmed)
    }

    /// Whether forgetting the name would lose nothing of worth.
    pub fn is_blank(&self) -> bool {
        self.known.is_none() && self.writes.fenced_until == Moment::default()
    }

    /// Whether the answer to a request sent then says anything about now.
    pub fn trusts(&self, sent: Moment) -> bool {
        self.writers == 0 && sent > self.barrier && sent > self.writes.fenced_until
    }

    /// Whether no earlier request has been overtaken by a write or a contradiction since it was sent.
    pub fn still_stands(&self, sent: Moment) -> bool {
        sent > self.barrier
    }

    /// Whether an answer that differs from `known` is certainly the newer of the two.
    pub fn is_superseded_by(&self, exchange: Exchange) -> bool {
        exchange.true_at > self.heard && self.still_stands(exchange.sent)
    }

    /// The version, unless a write may have changed its metadata, which a 304 would not show.
    pub fn reliable(&self) -> Option<&Arc<CachedHead>> {
        self.known.as_ref().filter(|_| !self.is_unverified)
    }

    /// Takes in an answer that named `seen`.
    pub fn record(&mut self, seen: &Arc<CachedHead>, exchange: Exchange) {
        let is_trusted = self.trusts(exchange.sent);
        match &self.known {
            Some(known) if known.head.version == seen.head.version && known.head.modified == seen.head.modified => {
                self.heard = exchange.answered;
                if !is_trusted || self.confirmed.is_some_and(|at| at > exchange.true_at) {
                    return;
                }
            }
            // The two answers overlapped, so either may be the newer. A client has seen each: trust neither.
            Some(_) if exchange.true_at < self.heard => return self.doubt(exchange.answered),
            _ => self.heard = exchange.answered,
        }
        (self.known, self.is_unverified, self.is_uncacheable) = (Some(seen.clone()), !is_trusted, false);
        self.confirmed = is_trusted.then_some(exchange.true_at);
    }

    /// Takes in a listing that named `known` again.
    pub fn confirm(&mut self, exchange: Exchange) {
        self.heard = exchange.answered;
        if self.trusts(exchange.sent) && !self.is_unverified {
            self.confirmed = self.confirmed.max(Some(exchange.true_at));
        }
    }

    /// Nothing learned or asked until now may be relied on.
    pub fn doubt(&mut self, now: Moment) {
        (self.confirmed, self.barrier) = (None, now);
        if self.known.is_some() {
            self.writes.changed = now;
        }
    }

    /// Like [`Self::doubt`], and the head goes too: its metadata may have changed under the same ETag.
    pub fn forget(&mut self, now: Moment) {
        self.doubt(now);
        (self.known, self.is_uncacheable) = (None, false);
    }

    pub fn begin_write(&mut self) {
        self.writers += 1;
        (self.confirmed, self.is_unverified) = (None, true);
    }

    pub fn end_write(&mut self, may_still_land: bool, now: Moment) {
        self.writers -= 1;
        self.forget(now);
        let fenced_until = if may_still_land {
            now.after(LINGER)
        } else {
            Moment::default()
        };
        self.writes.merge(Writes {
            changed: now,
            fenced_until,
        });
    }

    /// A client's HEAD or listing named the object at this moment.
    pub fn name_to_client(&mut self, at: Moment) {
        self.named = self.named.max(at);
    }

    /// Whether this suffix read is the first since the object was named.
    pub fn take_excuse(&mut self, now: Moment) -> bool {
        std::mem::replace(&mut self.suffix_read, now) < self.named
    }
}
