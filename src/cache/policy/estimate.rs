//! What the hit ratio would be at other sizes: the real policy, run on a sample of the blocks.
//!
//! A block is in the sample with a chance of its size over a *quantum*, and then stands for a whole quantum. So the
//! simulation has the same few thousand items whatever the sizes of the cache and the objects. Only misses are
//! estimated; the bytes read are counted exactly, so it hardly matters whether a very hot block is in the sample.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cache::base::address::ContentId;
use crate::cache::base::span::{BLOCK, GRAIN};
use crate::cache::policy::{Clock, Item, Policy, Usage};

/// Labels, and sizes in halves of the real one.
const SIZES: [(&str, u64); 4] = [("0.5x", 1), ("1x", 2), ("2x", 4), ("4x", 8)];
/// The sample of a full cache at its real size. The error is about one over its root.
const ITEMS: u64 = 4096;
/// About what it costs to keep an object of no size.
const MIN_WEIGHT: u64 = 256;
const STRIPES: usize = 16;
/// Samples that a thread gathers before it takes the shared lock.
const BATCH: usize = 128;
/// After this many samples at one quantum, their cost to each hit matters more than an exact answer.
const MANY_SAMPLES: u64 = 16 * ITEMS;
/// Old traffic counts half after this long, or after twice the capacity has been read.
const HALF_LIFE_SECONDS: f64 = 600.0;

pub struct Estimator {
    quantum: AtomicU64,
    stripes: [Stripe; STRIPES],
    simulation: Mutex<Simulation>,
}

#[derive(Default)]
#[repr(align(128))]
struct Stripe {
    bytes: AtomicU64,
    samples: Mutex<Vec<Sample>>,
}

impl Estimator {
    pub fn new(capacity: u64) -> Self {
        let simulation = Simulation::new(capacity);
        Self {
            quantum: simulation.quantum.into(),
            stripes: Default::default(),
            simulation: Mutex::new(simulation),
        }
    }

    /// Notes a read of `span` of an object of `size`.
    pub fn record(&self, id: ContentId, span: Range<u64>, size: u64) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
        let stripe = &self.stripes[STRIPE.with(|stripe| *stripe)];
        for (block, read) in cells(span.start..span.end.min(size), BLOCK, size) {
            stripe.bytes.fetch_add(read, Relaxed);
            let hash = foldhash::quality::FixedState::default().hash_one((id, block.start));
            let (length, quantum) = (block.end - block.start, self.quantum.load(Relaxed));
            let whole = Unit {
                block: hash,
                piece: None,
                length,
            };
            if read == length {
                if whole.is_sampled(quantum) {
                    self.push(stripe, Sample { unit: whole, read });
                }
            } else if (Unit {
                length: length.min(GRAIN),
                ..whole
            })
            .is_sampled(quantum)
            {
                for (piece, read) in cells(span.start.max(block.start)..span.end.min(block.end), GRAIN, size) {
                    let unit = Unit {
                        piece: Some(piece.start),
                        length: piece.end - piece.start,
                        ..whole
                    };
                    self.push(stripe, Sample { unit, read });
                }
            }
        }
    }

    /// The share of recent bytes that would have been hits, at each size.
    pub fn ratios(&self) -> [(&'static str, f64); 4] {
        self.stripes
            .iter()
            .for_each(|stripe| self.drain(stripe, &mut stripe.samples.lock()));
        let simulation = self.simulation.lock();
        let ratio = |missed: f64| {
            if simulation.read > 0.0 {
                (1.0 - missed / simulation.read).max(0.0)
            } else {
                0.0
            }
        };
        std::array::from_fn(|at| (SIZES[at].0, ratio(simulation.caches[at].missed)))
    }

    fn push(&self, stripe: &Stripe, sample: Sample) {
        let mut samples = stripe.samples.lock();
        samples.push(sample);
        if samples.len() >= BATCH {
            self.drain(stripe, &mut samples);
        }
    }

    fn drain(&self, stripe: &Stripe, samples: &mut Vec<Sample>) {
        let mut simulation = self.simulation.lock();
        simulation.count(stripe.bytes.swap(0, Relaxed));
        samples.drain(..).for_each(|sample| simulation.play(sample));
        if self.quantum.load(Relaxed) != simulation.quantum {
            self.quantum.store(simulation.quantum, Relaxed);
        }
    }
}

/// The cells of a grid over an object that `span` meets, each with the number of its bytes in `span`.
fn cells(span: Range<u64>, grid: u64, size: u64) -> impl Iterator<Item = (Range<u64>, u64)> {
    let numbers = if span.is_empty() {
        0..0
    } else {
        span.start / grid..span.end.div_ceil(grid)
    };
    numbers.map(move |number| {
        let cell = number * grid..(number * grid).saturating_add(grid).min(size);
        let read = cell.end.min(span.end) - cell.start.max(span.start);
        (cell, read)
    })
}

#[derive(Clone, Copy)]
struct Unit {
    block: u64,
    piece: Option<u64>,
    length: u64,
}

impl Unit {
    fn key(self) -> u64 {
        foldhash::quality::FixedState::default().hash_one((self.block, self.piece))
    }

    fn weight(self) -> u64 {
        self.length.max(MIN_WEIGHT)
    }

    /// By the block's hash, so that a block is in the sample whenever one of its pieces is.
    fn is_sampled(self, quantum: u64) -> bool {
        ((u128::from(self.block) * u128::from(quantum)) >> 64) < u128::from(self.weight())
    }
}

struct Sample {
    unit: Unit,
    read: u64,
}

struct Simulation {
    capacity: u64,
    /// Starts small, so that a small working set is simulated exactly, and grows until the caches can fill.
    quantum: u64,
    /// Samples since the quantum last grew.
    played: u64,
    caches: [Miniature; 4],
    read: f64,
    counted: Instant,
}

impl Simulation {
    fn new(capacity: u64) -> Self {
        let caches = SIZES.map(|(_, halves)| Miniature::new((capacity / 2).saturating_mul(halves)));
        Self {
            capacity,
            quantum: MIN_WEIGHT,
            played: 0,
            caches,
            read: 0.0,
            counted: Instant::now(),
        }
    }

    fn count(&mut self, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let seconds = std::mem::replace(&mut self.counted, Instant::now())
            .elapsed()
            .as_secs_f64();
        let kept = 0.5_f64.powf(bytes as f64 / (2.0 * self.capacity as f64) + seconds / HALF_LIFE_SECONDS);
        self.read = self.read * kept + bytes as f64;
        self.caches.iter_mut().for_each(|cache| cache.missed *= kept);
    }

    fn play(&mut self, sample: Sample) {
        if !sample.unit.is_sampled(self.quantum) {
            return;
        }
        self.caches
            .iter_mut()
            .for_each(|cache| cache.play(&sample, self.quantum));
        self.played += 1;
        let is_crowded = self.caches[3].items.len() as u64 > ITEMS / 2;
        let for_room = if is_crowded { self.quantum * 2 } else { 0 };
        let for_speed = if self.played > MANY_SAMPLES {
            (self.read as u64 / ITEMS / 2).next_power_of_two()
        } else {
            0
        };
        let wanted = for_room.max(for_speed).min(self.capacity / ITEMS);
        if wanted > self.quantum {
            (self.quantum, self.played) = (wanted, 0);
            self.caches.iter_mut().for_each(|cache| cache.thin(wanted));
        }
    }
}

struct Simulated {
    unit: Unit,
    weight: u64,
    usage: Usage,
}

impl Item for Arc<Simulated> {
    fn key(&self) -> u64 {
        self.unit.key()
    }
    fn length(&self) -> u32 {
        self.unit.length as u32
    }
    fn weight(&self) -> u64 {
        self.weight
    }
    fn usage(&self) -> &Usage {
        &self.usage
    }
}

/// A cache of one size.
struct Miniature {
    capacity: u64,
    clock: Clock,
    policy: Policy<Arc<Simulated>>,
    items: HashMap<u64, Arc<Simulated>>,
    missed: f64,
}

impl Miniature {
    fn new(capacity: u64) -> Self {
        let (clock, policy) = (Clock::new(capacity), Self::policy(capacity));
        Self {
            capacity,
            clock,
            policy,
            items: HashMap::default(),
            missed: 0.0,
        }
    }

    fn policy(capacity: u64) -> Policy<Arc<Simulated>> {
        Policy::new((capacity / 1024).min(8 * ITEMS) as usize)
    }

    fn play(&mut self, &Sample { unit, read }: &Sample, quantum: u64) {
        let whole = Unit { piece: None, ..unit };
        if let Some(item) = self.items.get(&whole.key()).or_else(|| self.items.get(&unit.key())) {
            item.usage.touch(self.clock.now(), read as u32, item.length());
            return;
        }
        self.missed += read as f64 * (quantum as f64 / unit.weight() as f64).max(1.0);
        self.insert(unit, read, quantum);
    }

    fn insert(&mut self, unit: Unit, read: u64, quantum: u64) {
        let item = Arc::new(Simulated {
            unit,
            weight: unit.weight().max(quantum),
            usage: Usage::default(),
        });
        self.policy.insert(item.clone(), &self.clock);
        item.usage.touch(self.clock.now(), read as u32, item.length());
        self.items.insert(unit.key(), item);
        while let Some(gone) = self.policy.evict(self.capacity, &self.clock) {
            self.items.remove(&gone.key());
        }
    }

    /// Starts over with the items that a larger quantum leaves in the sample.
    fn thin(&mut self, quantum: u64) {
        self.policy = Self::policy(self.capacity);
        for item in std::mem::take(&mut self.items)
            .into_values()
            .filter(|item| item.unit.is_sampled(quantum))
        {
            self.insert(item.unit, item.unit.length, quantum);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: u64) -> ContentId {
        ContentId {
            name: number,
            version: 7,
        }
    }

    /// The estimates, and the truth from caches that see every read, for whole reads of objects of one block.
    fn compare(capacity: u64, size: u64, objects: impl Iterator<Item = u64>) {
        let (estimator, mut full) = (Estimator::new(capacity), Simulation::new(capacity));
        for number in objects {
            estimator.record(id(number), 0..size, size);
            let sample = Sample {
                unit: Unit {
                    block: number,
                    piece: None,
                    length: size,
                },
                read: size,
            };
            full.count(size);
            full.caches.iter_mut().for_each(|cache| cache.play(&sample, 1));
        }
        assert!(
            estimator.quantum.load(Relaxed) >= size * 3 / 2,
            "only a sample was simulated"
        );
        for ((label, estimate), cache) in estimator.ratios().into_iter().zip(&full.caches) {
            let truth = 1.0 - cache.missed / full.read;
            assert!(
                (estimate - truth).abs() < 0.04,
                "{label}: estimated {estimate}, was {truth}"
            );
        }
    }

    #[test]
    fn a_loop_is_estimated_like_full_runs() {
        compare(8000 * BLOCK, BLOCK, (0..5).flat_map(|_| 0..12_000));
    }

    #[test]
    fn skewed_reads_of_small_objects_are_estimated_like_full_runs() {
        let mut rng = fastrand::Rng::with_seed(1);
        compare(
            8000 * 4096,
            4096,
            (0..100_000).map(|_| 200_000_f64.powf(rng.f64()) as u64),
        );
    }

    #[test]
    fn a_small_working_set_is_exact_and_pieces_hit_in_whole_blocks() {
        let estimator = Estimator::new(1 << 40);
        assert_eq!(estimator.ratios().map(|(_, ratio)| ratio), [0.0; 4]);
        estimator.record(id(1), 0..300_000, 300_000);
        (0..300).for_each(|number| estimator.record(id(1), number * 1000..(number + 1) * 1000, 300_000));
        assert!(estimator.ratios().iter().all(|(_, ratio)| (ratio - 0.5).abs() < 0.01));
    }

    #[test]
    fn a_small_working_set_is_only_sampled_once_it_is_busy() {
        let estimator = Estimator::new(1 << 30);
        (0..200_000).for_each(|number| estimator.record(id(number % 1000), 0..4096, 4096));
        assert!(estimator.ratios().iter().all(|(_, ratio)| (0.99..=1.0).contains(ratio)));
        assert!(estimator.simulation.lock().caches[3].items.len() < 200);
    }

    #[test]
    fn it_follows_recent_traffic_in_bounded_memory() {
        let estimator = Estimator::new(64 << 20);
        (0..1000).for_each(|_| estimator.record(id(0), 0..1 << 20, 1 << 20));
        assert!(estimator.ratios()[1].1 > 0.99);
        (1..300_000).for_each(|number| estimator.record(id(number), 0..4096, 4096));
        assert!(estimator.ratios()[1].1 < 0.05);
        assert!(estimator.simulation.lock().caches[3].items.len() as u64 <= 4 * ITEMS);
    }
}
