//! What writes, invalidations and listings mean for things that have no entry in the catalog.
//!
//! A name in the catalog hears of each event itself. But a name that was evicted may come back with an old record from
//! the disk, and a cached listing covers names that were never there. So each event also leaves a mark on the names
//! that it covers, and nothing that was learned before that mark is relied on.
//!
//! Each kind of event has a [`RangeMap`] of its own, so that a flood of one kind never widens the marks of another.
//! A map is exact until it is full, and then grows coarser inside the prefixes that fill it. For example, 50,000
//! deletes under `lake/tmp/` whose outcome was lost may keep all of `lake/tmp/` uncached for five minutes, while
//! `lake/tables/` goes on hitting.
//!
//! A wider mark can cost a request, but never gives a stale answer. A map is exact for about 400 writes with 8 MiB of
//! memory, and for about 12,000 from 256 MiB on.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;

use parking_lot::RwLock;

use super::access::Terms;
use super::ranges::{Mark, Names, RangeMap};
use super::tuning::{FENCE_MAP_DIVISOR, LARGEST_FENCE_MAP};
use crate::cache::base::budget::{Budget, Use};
use crate::cache::base::time::Moment;
use crate::s3::{Listed, Listing, Name};

/// A name's place among those that are being written.
const WRITER_OVERHEAD: u64 = 64;

/// The last listing that may have shown a name to a client.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LastListing {
    pub shown: Moment,
    /// That listing's terms, and when the store made it. `None` if it overlapped in time with another listing of the
    /// name, since either may then have shown the later version.
    pub newest: Option<(Terms, Moment)>,
}

impl Mark for LastListing {
    fn join(&self, other: &Self) -> Self {
        if self == other {
            return self.clone();
        }
        let mut both = [self, other];
        both.sort_by_key(|listing| listing.shown);
        let [earlier, later] = both;
        Self {
            shown: later.shown,
            newest: later.newest.clone().filter(|(_, true_at)| *true_at > earlier.shown),
        }
    }

    fn moment(&self) -> Moment {
        self.shown
    }
}

#[derive(Debug, Default)]
struct Marks {
    /// How many writes of each name are under way. Each holds a lease on memory, which bounds this map without
    /// coarsening.
    writers: BTreeMap<Box<str>, u32>,
    writers_weight: u64,
    /// When a write last ended, or a prefix was purged.
    changed: RangeMap<Moment>,
    /// Until when the store may still carry out a write whose answer was lost.
    may_land: RangeMap<Moment>,
    /// When an answer contradicted what was known of a name. Cached listings stay valid, which they do not after a
    /// write.
    invalidated: RangeMap<Moment>,
    listed: RangeMap<LastListing>,
    /// The memory that each map may take.
    capacity: u64,
}

impl Marks {
    fn weight(&self) -> u64 {
        let maps = self.changed.weight() + self.may_land.weight() + self.invalidated.weight() + self.listed.weight();
        maps + self.writers_weight
    }

    /// Brings each full map well below its capacity, so that the next marks are cheap.
    fn make_room(&mut self, now: Moment) {
        let target = self.capacity / 8 * 7;
        if self.may_land.weight() > self.capacity {
            // Merging gives a range the later mark, so a fence that has expired would stand again if it were merged
            // with one that has not. Expired fences are therefore moved to `changed` first.
            for (names, until) in self.may_land.take_before(now) {
                self.changed.add(names, until);
            }
            self.may_land.coarsen(target);
        }
        for map in [&mut self.changed, &mut self.invalidated] {
            if map.weight() > self.capacity {
                map.coarsen(target);
            }
        }
        if self.listed.weight() > self.capacity {
            self.listed.coarsen(target);
        }
    }
}

#[derive(Debug)]
pub struct Fences {
    /// No other lock is taken while this one is held.
    marks: RwLock<Marks>,
    budget: Arc<Budget>,
}

/// Questions.
impl Fences {
    pub fn new(budget: Arc<Budget>) -> Self {
        let marks = Marks {
            capacity: (budget.capacity() / FENCE_MAP_DIVISOR).min(LARGEST_FENCE_MAP),
            ..Marks::default()
        };
        Self {
            marks: RwLock::new(marks),
            budget,
        }
    }

    /// For a name that comes into the catalog: its barrier, and until when a write of it may land.
    pub fn of_name(&self, name: &Name) -> (Moment, Moment) {
        let marks = self.marks.read();
        let changed = marks.changed.get(name.as_str());
        let barrier = changed.max(marks.invalidated.get(name.as_str()));
        (barrier, changed.max(marks.may_land.get(name.as_str())))
    }

    /// When anything under `prefix` was last written or purged; `None` while a write there may still land.
    pub fn quiet_since(&self, prefix: &Name, now: Moment) -> Option<Moment> {
        let prefix = prefix.as_str();
        self.quiet_among(&Names::under(prefix), Included(prefix), now)
    }

    /// The same for the names behind `after`, up to and with all that start with `through`. Both are `BUCKET/KEY`.
    pub fn quiet_between(&self, after: &str, through: &str, now: Moment) -> Option<Moment> {
        self.quiet_among(&Names::behind(after, through), Excluded(after), now)
    }

    fn quiet_among(&self, names: &Names, start: Bound<&str>, now: Moment) -> Option<Moment> {
        let marks = self.marks.read();
        let next_writer = marks.writers.range::<str, _>((start, Unbounded)).next();
        if next_writer.is_some_and(|(name, _)| names.contains(name)) {
            return None;
        }
        let until = marks.changed.latest(names).max(marks.may_land.latest(names));
        (until < now).then_some(until)
    }

    pub fn last_listing(&self, name: &Name) -> LastListing {
        self.marks.read().listed.get(name.as_str())
    }
}

/// Events.
impl Fences {
    pub fn begin_write(&self, name: &Name, now: Moment) {
        self.update(now, |marks| {
            let writers = marks.writers.entry(name.as_str().into()).or_default();
            *writers += 1;
            marks.writers_weight += writer_weight(name);
        });
    }

    /// `lands_until` is later than `now` if the write's outcome was lost.
    pub fn end_write(&self, name: &Name, now: Moment, lands_until: Moment) {
        let names = Names::only(name.as_str());
        self.update(now, |marks| {
            if let Some((key, writers @ 2..)) = marks.writers.remove_entry(name.as_str()) {
                marks.writers.insert(key, writers - 1);
            }
            marks.writers_weight -= writer_weight(name);
            if lands_until > now {
                marks.may_land.add(names, lands_until);
            } else {
                marks.changed.add(names, now);
            }
        });
    }

    /// Anything under `prefix` may have changed.
    pub fn outdate(&self, prefix: &str, now: Moment) {
        self.update(now, |marks| marks.changed.add(Names::under(prefix), now));
    }

    /// Requests for the name that were sent before `barrier` confirm nothing.
    pub fn invalidate(&self, name: &Name, barrier: Moment) {
        let names = Names::only(name.as_str());
        self.update(barrier, |marks| marks.invalidated.add(names, barrier));
    }

    /// A client is about to see this page, which was true at `true_at`.
    pub fn listed(&self, page: &Listing, terms: &Terms, true_at: Moment, now: Moment) {
        let mark = LastListing {
            shown: now,
            newest: Some((terms.clone(), true_at)),
        };
        for names in named_by(page) {
            self.update(now, |marks| marks.listed.add(names, mark.clone()));
        }
    }

    /// Gives each map this much memory, whatever the cache has.
    #[cfg(test)]
    pub fn set_capacity(&self, capacity: u64) {
        self.update(Moment::NEVER, |marks| marks.capacity = capacity);
    }

    fn update(&self, now: Moment, event: impl FnOnce(&mut Marks)) {
        let mut marks = self.marks.write();
        let before = marks.weight();
        event(&mut marks);
        marks.make_room(now);
        let after = marks.weight();
        if after > before {
            self.budget.add(Use::Catalog, after - before);
        } else if after < before {
            self.budget.release(Use::Catalog, before - after);
        }
    }
}

fn writer_weight(name: &Name) -> u64 {
    WRITER_OVERHEAD + name.as_str().len() as u64
}

/// Ranges that hold every object of the page, and no object that the store has and the page does not name.
///
/// A listing can lag, so a name that it lacks contradicts nothing. The keys before the page's first object and after
/// its last are therefore left out, and so are the directories that a delimiter has rolled up.
fn named_by(page: &Listing) -> Vec<Names> {
    let span = |group: &[Listed]| {
        Some(Names::between(
            group.first()?.name.as_str(),
            group.last()?.name.as_str(),
        ))
    };
    page.contiguous_groups().into_iter().filter_map(span).collect()
}
