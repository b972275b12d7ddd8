//! What a full cache keeps.
//!
//! New items pass through a small first-in-first-out window. On leaving it, an item takes a place in the main part
//! only if its history beats that of a resident. So a scan or a loop larger than the cache leaves the residents in
//! place, where LRU would evict each just before its next use, and a new working set still takes over.
//!
//! Time is counted in bytes inserted, so that the policy behaves alike at any speed.

pub mod estimate;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The window's share of the capacity. A loop over twice the capacity hits half of the rest.
pub const WINDOW_SHARE: u64 = 8;
const TICKS_PER_CAPACITY: u64 = 4096;
/// How many residents an item challenges before it is dropped.
const CHALLENGES: usize = 4;
/// Reads beyond this many prove no more, so a hot item's counter stops being written.
const MAX_READS: u32 = 4;
/// In place of the bytes served, for an item that was loaded on request and is still unread.
const PRIZED: u32 = u32::MAX;
/// After this long, an item that was read only once is no longer taken for the start of a loop.
const PATIENCE_SECONDS: u32 = 300;

/// Bytes inserted so far, in ticks from 1. Readers load it without a lock.
#[derive(Debug)]
pub struct Clock {
    inserted: AtomicU64,
    tick_shift: u32,
    began: tokio::time::Instant,
}

impl Clock {
    pub fn new(capacity: u64) -> Self {
        let tick_shift = (capacity / TICKS_PER_CAPACITY).max(1).ilog2();
        Self {
            inserted: AtomicU64::new(1 << tick_shift),
            tick_shift,
            began: tokio::time::Instant::now(),
        }
    }

    /// Wraps after half a million times the capacity, which costs one round of poor choices.
    pub fn now(&self) -> u32 {
        (self.inserted.load(Relaxed) >> self.tick_shift) as u32
    }

    pub fn advance(&self, bytes: u64) {
        self.inserted.fetch_add(bytes, Relaxed);
    }

    pub fn seconds(&self) -> u32 {
        self.began.elapsed().as_secs() as u32
    }
}

/// When an item was last read in its two earlier stays in the cache, latest first; 0 for never.
pub type History = [u32; 2];

/// What readers note about an item, without a lock.
#[derive(Debug, Default)]
pub struct Usage {
    last: AtomicU32,
    served: AtomicU32,
}

impl Usage {
    /// For an item that has just been read once.
    pub fn new(now: u32, length: u32) -> Self {
        Self {
            last: now.into(),
            served: length.into(),
        }
    }

    /// Notes that `served` bytes were read of an item of `length`. Counting bytes keeps one pass in many small
    /// reads from looking like many passes. True if the clock has moved since the last read.
    pub fn touch(&self, now: u32, served: u32, length: u32) -> bool {
        let is_later = self.last.load(Relaxed) != now;
        if is_later {
            self.last.store(now, Relaxed);
        }
        let add = |before| match before {
            PRIZED => Some(length.saturating_mul(2)),
            _ => (before < length.saturating_mul(MAX_READS)).then(|| before.saturating_add(served)),
        };
        _ = self.served.fetch_update(Relaxed, Relaxed, add);
        is_later
    }

    /// Lets the item take the place of any that was last read before now: someone has said that it will be needed.
    pub fn prize(&self, now: u32) {
        self.last.store(now, Relaxed);
        self.served.store(PRIZED, Relaxed);
    }

    pub fn is_prized(&self) -> bool {
        self.served.load(Relaxed) == PRIZED
    }

    pub fn standing(&self, length: u32, history: History, since: u32) -> Standing {
        match (self.last.load(Relaxed), self.served.load(Relaxed)) {
            // Hits do not move the clock, so those that came just before share its tick.
            (last, PRIZED) => Standing {
                history: [last.wrapping_add(1); 2],
                last,
                reads: 2,
                since,
            },
            (last, served) => Standing {
                history,
                last,
                reads: (served / length.max(1)).min(MAX_READS),
                since,
            },
        }
    }
}

/// The facts by which an item is judged.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    pub history: History,
    /// When it was last read.
    pub last: u32,
    /// How many times over its bytes were read in this stay.
    pub reads: u32,
    /// When this stay began, by [`Clock::seconds`].
    pub since: u32,
}

impl Standing {
    /// Whether this item deserves the place of `resident`.
    pub fn beats(&self, resident: &Standing, clock: &Clock) -> bool {
        let [previous, before_that] = self.history;
        let resident_reads = resident.reads + resident.history.iter().filter(|tick| **tick != 0).count() as u32;
        // Two earlier uses span a whole epoch, even a shuffled one, in which a resident of the same loop was read.
        let outlasted = before_that > resident.last;
        let returned_sooner = previous > resident.last
            && self.last.wrapping_sub(previous).saturating_mul(4) < clock.now().wrapping_sub(resident.last);
        let is_hotter = self.reads > resident_reads.max(1);
        let was_one_off = resident_reads <= 1 && clock.seconds().saturating_sub(resident.since) > PATIENCE_SECONDS;
        outlasted || returned_sooner || is_hotter || was_one_off
    }
}

/// The histories of items that have left, in a fixed table that forgets the oldest.
pub struct Ghosts {
    /// Fingerprint and history. Zeroed pages cost nothing until they are used.
    sets: Vec<[[u32; 3]; 4]>,
}

impl Ghosts {
    pub fn new(items: usize) -> Self {
        Self {
            sets: vec![[[0; 3]; 4]; items.div_ceil(4).max(1)],
        }
    }

    /// `key` is a well-mixed hash.
    pub fn recall(&mut self, key: u64) -> History {
        let (set, fingerprint) = self.set_of(key);
        set.iter()
            .find(|ghost| ghost[0] == fingerprint)
            .map_or([0; 2], |ghost| [ghost[1], ghost[2]])
    }

    pub fn remember(&mut self, key: u64, history: History) {
        let (set, fingerprint) = self.set_of(key);
        if let Some(ghost) = set.iter_mut().min_by_key(|ghost| (ghost[0] != fingerprint, ghost[1])) {
            *ghost = [fingerprint, history[0], history[1]];
        }
    }

    fn set_of(&mut self, key: u64) -> (&mut [[u32; 3]; 4], u32) {
        let index = key as u32 as usize % self.sets.len();
        (&mut self.sets[index], (key >> 32) as u32)
    }
}

pub trait Item {
    /// A well-mixed hash that is the same when the item comes back.
    fn key(&self) -> u64;
    /// The bytes that readers can get from it.
    fn length(&self) -> u32;
    /// The bytes that it takes up.
    fn weight(&self) -> u64;
    fn usage(&self) -> &Usage;
    /// Nobody will ask for it again.
    fn is_dead(&self) -> bool {
        false
    }
}

struct Resident<T> {
    item: T,
    history: History,
    since: u32,
}

impl<T: Item> Resident<T> {
    fn standing(&self) -> Standing {
        self.item.usage().standing(self.item.length(), self.history, self.since)
    }
}

/// The order in which a cache's items leave. The owner decides when one must.
pub struct Policy<T> {
    window: VecDeque<Resident<T>>,
    main: VecDeque<Resident<T>>,
    window_bytes: u64,
    bytes: u64,
    ghosts: Ghosts,
}

impl<T: Item> Policy<T> {
    pub fn new(ghosts: usize) -> Self {
        Self {
            window: VecDeque::new(),
            main: VecDeque::new(),
            window_bytes: 0,
            bytes: 0,
            ghosts: Ghosts::new(ghosts),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn insert(&mut self, item: T, clock: &Clock) {
        clock.advance(item.weight());
        item.usage().last.store(clock.now(), Relaxed);
        self.window_bytes += item.weight();
        self.bytes += item.weight();
        self.window.push_back(Resident {
            history: self.ghosts.recall(item.key()),
            since: clock.seconds(),
            item,
        });
    }

    /// Takes out the item that deserves its place least, while the cache holds more than `capacity`.
    pub fn evict(&mut self, capacity: u64, clock: &Clock) -> Option<T> {
        if self.bytes <= capacity {
            return None;
        }
        let main_capacity = capacity - capacity / WINDOW_SHARE;
        let loser = loop {
            let main_bytes = self.bytes - self.window_bytes;
            if main_bytes > main_capacity {
                break self.least_recent()?;
            }
            let candidate = self.window.pop_front()?;
            self.window_bytes -= candidate.item.weight();
            if candidate.item.is_dead() {
                break candidate;
            }
            if main_bytes + candidate.item.weight() > main_capacity {
                break self.challenge(candidate, clock);
            }
            self.main.push_back(candidate);
        };
        self.bytes -= loser.item.weight();
        self.ghosts
            .remember(loser.item.key(), [loser.standing().last, loser.history[0]]);
        Some(loser.item)
    }

    /// Takes out every dead item, in time linear in the number of all.
    pub fn sweep(&mut self) -> Vec<T> {
        let mut dead = Vec::new();
        for queue in [&mut self.window, &mut self.main] {
            let (gone, kept): (VecDeque<_>, _) =
                std::mem::take(queue).into_iter().partition(|each| each.item.is_dead());
            *queue = kept;
            dead.extend(gone.into_iter().map(|each| each.item));
        }
        self.window_bytes = self.window.iter().map(|each| each.item.weight()).sum();
        self.bytes -= dead.iter().map(Item::weight).sum::<u64>();
        dead
    }

    /// Returns the loser; the winner is in the main part. Residents take turns at being challenged.
    fn challenge(&mut self, candidate: Resident<T>, clock: &Clock) -> Resident<T> {
        let standing = candidate.standing();
        for _ in 0..CHALLENGES {
            let Some(resident) = self.main.pop_front() else { break };
            if resident.item.is_dead() || standing.beats(&resident.standing(), clock) {
                self.main.push_back(candidate);
                return resident;
            }
            self.main.push_back(resident);
        }
        candidate
    }

    fn least_recent(&mut self) -> Option<Resident<T>> {
        let sample = self.main.iter().take(CHALLENGES).enumerate();
        let (position, _) = sample.min_by_key(|(_, each)| (!each.item.is_dead(), each.standing().last))?;
        self.main.rotate_left(position);
        self.main.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::hash::BuildHasher;
    use std::rc::Rc;

    use super::*;

    const SIZE: u32 = 1000;
    const PLACES: u64 = 1000;

    impl Item for Rc<(u64, Usage)> {
        fn key(&self) -> u64 {
            foldhash::quality::FixedState::default().hash_one(self.0)
        }
        fn length(&self) -> u32 {
            SIZE
        }
        fn weight(&self) -> u64 {
            SIZE.into()
        }
        fn usage(&self) -> &Usage {
            &self.1
        }
    }

    struct Toy {
        clock: Clock,
        policy: Policy<Rc<(u64, Usage)>>,
        items: HashMap<u64, Rc<(u64, Usage)>>,
    }

    impl Toy {
        fn new() -> Self {
            Self {
                clock: Clock::new(PLACES * u64::from(SIZE)),
                policy: Policy::new(8000),
                items: HashMap::new(),
            }
        }

        fn hit_ratio(&mut self, keys: impl IntoIterator<Item = u64>) -> f64 {
            let (mut hits, mut reads) = (0, 0);
            for key in keys {
                reads += 1;
                hits += u32::from(self.items.contains_key(&key));
                let item = self.items.entry(key).or_insert_with(|| {
                    let item = Rc::new((key, Usage::default()));
                    self.policy.insert(item.clone(), &self.clock);
                    item
                });
                item.1.touch(self.clock.now(), SIZE, SIZE);
                while let Some(gone) = self.policy.evict(PLACES * u64::from(SIZE), &self.clock) {
                    self.items.remove(&gone.0);
                }
            }
            f64::from(hits) / f64::from(reads)
        }
    }

    #[test]
    fn a_loop_over_twice_the_cache_hits_in_order_and_shuffled() {
        for shuffles in [false, true] {
            let (mut cache, mut keys, mut rng) =
                (Toy::new(), Vec::from_iter(0..2 * PLACES), fastrand::Rng::with_seed(1));
            for epoch in 0..8 {
                if shuffles {
                    rng.shuffle(&mut keys);
                }
                let ratio = cache.hit_ratio(keys.clone());
                let least = [0.0, 0.3].get(epoch).unwrap_or(&0.35);
                assert!(ratio >= *least, "epoch {epoch}, shuffled {shuffles}: {ratio}");
            }
        }
    }

    #[test]
    fn a_hot_set_outlives_a_scan_even_if_it_came_to_a_full_cache() {
        let mut cache = Toy::new();
        cache.hit_ratio(10_000..12_000);
        (0..4).for_each(|_| _ = cache.hit_ratio(0..300));
        cache.hit_ratio(20_000..40_000);
        assert!(cache.hit_ratio(0..300) > 0.95);
    }

    #[test]
    fn a_new_working_set_takes_over() {
        let mut cache = Toy::new();
        (0..6).for_each(|_| _ = cache.hit_ratio(10_000..10_900));
        (0..5).for_each(|_| _ = cache.hit_ratio(0..800));
        assert!(cache.hit_ratio(0..800) > 0.95);
    }
}
