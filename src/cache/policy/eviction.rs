//! The order in which a full cache evicts.
//!
//! New items pass through a small first-in-first-out window. On leaving it, an item takes a place in the main part
//! only if its history beats that of a resident. So a scan or a loop larger than the cache leaves the residents in
//! place, where LRU would evict each just before its next use, and a new working set still takes over.

use std::collections::VecDeque;

use super::clock::Clock;
use super::ghosts::{Ghosts, History};
use super::usage::{Stats, Usage};

/// The window's share of the capacity. A loop over twice the capacity hits half of the rest.
pub const WINDOW_SHARE: u64 = 8;
/// How many residents an item challenges before it is dropped.
const CHALLENGES: usize = 4;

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
}

impl<T: Item> Resident<T> {
    fn stats(&self) -> Stats {
        self.item.usage().stats(self.item.length(), self.history)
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
        item.usage().mark_inserted(clock.now());
        self.window_bytes += item.weight();
        self.bytes += item.weight();
        self.window.push_back(Resident {
            history: self.ghosts.recall(item.key()),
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
            .remember(loser.item.key(), [loser.stats().last, loser.history[0]]);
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
        let stats = candidate.stats();
        for _ in 0..CHALLENGES {
            let Some(resident) = self.main.pop_front() else { break };
            if resident.item.is_dead() || stats.beats(&resident.stats(), clock) {
                self.main.push_back(candidate);
                return resident;
            }
            self.main.push_back(resident);
        }
        candidate
    }

    fn least_recent(&mut self) -> Option<Resident<T>> {
        let sample = self.main.iter().take(CHALLENGES).enumerate();
        let (position, _) = sample.min_by_key(|(_, each)| (!each.item.is_dead(), each.stats().last))?;
        self.main.rotate_left(position);
        self.main.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::hash::BuildHasher;
    use std::rc::Rc;
    use std::time::Duration;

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
            let mut hits = 0;
            let mut reads = 0;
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

    /// Reads `keys` in the course of an hour.
    async fn slow_pass(cache: &mut Toy, keys: &[u64]) -> f64 {
        let mut ratio = 0.0;
        for part in keys.chunks(keys.len() / 100) {
            ratio += cache.hit_ratio(part.iter().copied()) / 100.0;
            tokio::time::advance(Duration::from_secs(36)).await;
        }
        ratio
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_loop_over_twice_the_cache_hits_in_order_and_shuffled_and_then_gives_way() {
        for shuffles in [false, true] {
            let mut cache = Toy::new();
            let mut keys = Vec::from_iter(0..2 * PLACES);
            let mut rng = fastrand::Rng::with_seed(1);
            for epoch in 0..8 {
                if shuffles {
                    rng.shuffle(&mut keys);
                }
                let ratio = slow_pass(&mut cache, &keys).await;
                let least = [0.0, 0.3].get(epoch).unwrap_or(&0.35);
                assert!(ratio >= *least, "epoch {epoch}, shuffled {shuffles}: {ratio}");
            }
            let new = Vec::from_iter(10_000..10_800);
            for _ in 0..5 {
                slow_pass(&mut cache, &new).await;
            }
            assert!(slow_pass(&mut cache, &new).await > 0.95);
        }
    }

    #[test]
    fn a_loop_over_ten_times_the_cache_hits_in_its_second_pass() {
        let mut cache = Toy::new();
        cache.hit_ratio(0..10 * PLACES);
        assert!(cache.hit_ratio(0..10 * PLACES) > 0.08);
    }

    #[test]
    fn items_that_were_read_once_leave_after_a_long_scan() {
        let mut cache = Toy::new();
        cache.hit_ratio(0..20 * PLACES);
        assert!(cache.hit_ratio(0..PLACES) < 0.05);
    }

    #[test]
    fn a_hot_set_outlives_a_scan_even_if_it_came_to_a_full_cache() {
        let mut cache = Toy::new();
        cache.hit_ratio(10_000..12_000);
        for _ in 0..4 {
            cache.hit_ratio(0..300);
        }
        cache.hit_ratio(20_000..40_000);
        assert!(cache.hit_ratio(0..300) > 0.95);
    }

    #[test]
    fn a_new_working_set_takes_over() {
        let mut cache = Toy::new();
        for _ in 0..6 {
            cache.hit_ratio(10_000..10_900);
        }
        for _ in 0..5 {
            cache.hit_ratio(0..800);
        }
        assert!(cache.hit_ratio(0..800) > 0.95);
    }
}
