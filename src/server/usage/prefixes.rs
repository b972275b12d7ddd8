//! Usage by directory, in bounded memory.
//!
//! Nothing is sampled or dropped. When a table is full, its least used directories are added to their parents.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::cause::Cause;
use super::shapes::Shapes;

/// Each thread keeps to one table, so that hits on the same directory do not meet at a lock.
const TABLES: usize = 32;
const DIRECTORIES_PER_TABLE: usize = 256;
/// A longer directory counts under an ancestor.
const MAX_DIRECTORY: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wait {
    pub requests: u64,
    /// Added up over all requests.
    pub seconds: f64,
    /// By the clock: time in which several requests waited is divided among them.
    pub elapsed: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub requests: u64,
    pub object_bytes: u64,
    /// Listings and other documents.
    pub other_bytes: u64,
    /// By [`Cause`].
    pub waits: [Wait; Cause::ALL.len()],
    /// The listings and 404s, among `waits`, that gave the same answer as before.
    pub repeats: Wait,
    /// The relayed reads of a version that had been read before.
    pub repeated_bypasses: Wait,
    /// The listings among `repeats`.
    pub repeated_listings: u64,
    /// The reads that gave the same answer as before, of a name that is missing or does not look like data.
    pub polls: u64,
    /// Successful GETs.
    pub gets: u64,
    /// An object was seen to be overwritten or deleted.
    pub has_changed: bool,
    /// A listing differed from an earlier one, or an object that was missing has appeared.
    pub has_new_names: bool,
    /// Clients wrote here through the proxy.
    pub has_writes: bool,
    /// A write had a condition, or went to a commit log. Its client expects that others write here too.
    pub has_contested_writes: bool,
    pub has_commit_log: bool,
    pub has_refusal: bool,
    /// A name like that of data got a 404, or a listing was empty.
    pub has_missing_data: bool,
    /// Clients used names that do not look like data.
    pub has_other_names: bool,
    pub data: Shapes,
    /// Objects were relayed because the store says `no-store`.
    pub has_no_store: bool,
    /// Part of this belongs to directories up to this far below.
    pub levels_below: u8,
}

impl Wait {
    /// A request that got a 503, or whose client hung up, adds its time although it is not counted.
    pub fn is_any(self) -> bool {
        self.requests > 0 || self.seconds > 0.0
    }
}

impl AddAssign for Wait {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.seconds += other.seconds;
        self.elapsed += other.elapsed;
    }
}

impl Usage {
    pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.add("", part);
        }
        sum
    }

    pub fn wait(&self, cause: Cause) -> Wait {
        self.waits[cause as usize]
    }

    pub fn total_wait(&self) -> Wait {
        let mut total = Wait::default();
        for wait in self.waits {
            total += wait;
        }
        total
    }

    /// Adds the usage of the directory at `path` below this one. An empty `path` is this directory.
    pub fn add(&mut self, path: &str, other: &Self) {
        self.requests += other.requests;
        self.object_bytes += other.object_bytes;
        self.other_bytes += other.other_bytes;
        for (own, wait) in self.waits.iter_mut().zip(other.waits) {
            *own += wait;
        }
        self.repeats += other.repeats;
        self.repeated_bypasses += other.repeated_bypasses;
        self.repeated_listings += other.repeated_listings;
        self.polls += other.polls;
        self.gets += other.gets;
        self.has_contested_writes |= other.has_contested_writes;
        self.has_changed |= other.has_changed;
        self.has_new_names |= other.has_new_names;
        self.has_writes |= other.has_writes;
        self.has_commit_log |= other.has_commit_log;
        self.has_refusal |= other.has_refusal;
        self.has_missing_data |= other.has_missing_data;
        self.has_other_names |= other.has_other_names;
        self.data.add(path, &other.data);
        self.has_no_store |= other.has_no_store;
        self.levels_below = self.levels_below.max(other.levels_below);
    }

    /// A request counts as much as 64 KiB.
    fn weight(&self) -> u64 {
        self.requests + (self.object_bytes >> 16)
    }
}

/// Aligned so that two tables' locks never share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Table(Mutex<foldhash::HashMap<Box<str>, Usage>>);

#[derive(Default)]
pub struct Prefixes([Table; TABLES]);

impl Prefixes {
    /// Updates the directory of `path`, which is `BUCKET/KEY` or `BUCKET/PREFIX`.
    pub fn update(&self, path: &str, change: impl FnOnce(&mut Usage)) {
        let directory = directory_within(path, MAX_DIRECTORY);
        let is_ancestor = path.len() > MAX_DIRECTORY && path[directory.len()..].contains('/');
        let mut table = self.0[table_of_this_thread()].0.lock();
        let usage = match table.get_mut(directory) {
            Some(usage) => usage,
            None => {
                if table.len() >= DIRECTORIES_PER_TABLE {
                    roll_up(&mut table);
                }
                table.entry(directory.into()).or_default()
            }
        };
        usage.levels_below = usage.levels_below.max(is_ancestor.into());
        change(usage);
        if is_ancestor {
            // The shapes that `change` added are relative to the long directory, so they would be wrong in this row.
            usage.data = Shapes::default();
        }
    }

    pub fn snapshot(&self) -> BTreeMap<String, Usage> {
        let mut all = BTreeMap::<String, Usage>::new();
        for table in &self.0 {
            let copy = table.0.lock().clone();
            for (directory, usage) in copy {
                all.entry(directory.into()).or_default().add("", &usage);
            }
        }
        all
    }
}

fn table_of_this_thread() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static OWN: usize = NEXT.fetch_add(1, Relaxed) % TABLES);
    OWN.with(|own| *own)
}

/// `path` up to the last slash in its first `length` bytes.
fn directory_within(path: &str, length: usize) -> &str {
    let start = &path.as_bytes()[..length.min(path.len())];
    &path[..memchr::memrchr(b'/', start).map_or(0, |slash| slash + 1)]
}

/// Frees at least a quarter of the table. Each pass moves half of it one level up, so this ends.
fn roll_up(table: &mut foldhash::HashMap<Box<str>, Usage>) {
    while table.len() > DIRECTORIES_PER_TABLE * 3 / 4 {
        let mut rows: Vec<_> = table.drain().collect();
        let half = rows.len() / 2;
        rows.select_nth_unstable_by_key(half, |(_, usage)| usage.weight());
        table.extend(rows.drain(half..));
        for (directory, mut usage) in rows {
            let parent = directory_within(&directory, directory.len().saturating_sub(1));
            usage.levels_below = usage.levels_below.saturating_add(1);
            let path = &directory[parent.len()..];
            table.entry(parent.into()).or_default().add(path, &usage);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_keeps_the_busy_directories_and_every_byte() {
        let prefixes = Prefixes::default();
        let read = |path: &str| {
            prefixes.update(path, |usage| {
                usage.requests += 1;
                usage.object_bytes += 10;
            });
        };
        prefixes.update("b/cold/0/log/k", |usage| usage.has_commit_log = true);
        for number in 0..10_000 {
            read(&format!("b/cold/{number}/x/k"));
            read("b/hot/k");
        }
        read(&format!("b/long/{}/k", "é".repeat(400)));
        let all = prefixes.snapshot();
        assert!(all.len() <= DIRECTORIES_PER_TABLE);
        assert_eq!(Usage::sum(all.values()).object_bytes, 200_010);
        assert_eq!(all["b/hot/"].object_bytes, 100_000);
        assert_eq!(all["b/cold/"].levels_below, 2);
        // Equal weights are rolled up in the map's order, so the mark may be with any ancestor.
        let (marked, usage) = all.iter().find(|(_, usage)| usage.has_commit_log).unwrap();
        let below = "b/cold/0/log/".strip_prefix(marked).unwrap();
        assert!(below.matches('/').count() <= usage.levels_below.into());
        assert_eq!([all["b/long/"].levels_below, all["b/hot/"].levels_below], [1, 0]);
    }
}
