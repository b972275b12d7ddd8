//! Opens the data files of a Delta, Iceberg or Lance table, whose engine takes their names from a log.
//!
//! Such names cannot be guessed, so they come from the log, as `logs` has it parsed. A table with few files has their
//! footers fetched at once, while the engine is still busy with the log. In a larger table a query may skip nearly all
//! files, so the others are opened only once the query has opened a tenth of those in the same partitions.
//!
//! Not every log can be parsed: a Delta checkpoint is a Parquet file of any size, and a catalog may plan the scan
//! itself. So after a client has opened three files that no log named, the predictor lists what their names have in
//! common.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use crate::cache::is_commit_log;
use crate::proxy::prefetch::format::Format;
use crate::proxy::prefetch::format::log::Named;
use crate::proxy::prefetch::known::listings::fetchable;
use crate::proxy::prefetch::known::profile::Opening;
use crate::proxy::prefetch::plan::{Fetch, Finding, Plan};
use crate::proxy::prefetch::predictor::{Observation, Predictor, What};
use crate::proxy::prefetch::recent::{Recent, State};
use crate::proxy::prefetch::tuning::{
    FEW_FILES, FILES_TO_LIST, LIKELY_TAIL_READ, LISTED_GROWTH, PATIENCE, SCAN_BYTES, SCAN_SHARE, SCAN_TTL, TRIAL,
};
use crate::s3::{ByteRange, Listing, Name};

const MAX_FILES: usize = 8192;
/// How many of a query's latest files show which partitions it reads.
const MAX_KEYS: usize = 32;

#[derive(Debug, Default)]
struct File {
    size: Option<u64>,
    is_removed: bool,
    /// Whether the current query has opened it, and whether it has been planned for that query.
    is_opened: bool,
    is_planned: bool,
    /// Some query has opened it or had it planned, so its footer is likely to be cached.
    has_footer: bool,
}

#[derive(Debug, Default)]
struct Table {
    /// By their keys.
    files: BTreeMap<String, File>,
    key_bytes: usize,
    /// The number of the current query, and how much of each file's end has been planned for it.
    query: u32,
    tail: u64,
    last_opened: Option<Instant>,
    /// The latest files that the query has opened, and how many it has opened in all.
    latest: Vec<String>,
    opened: usize,
    /// How many files that nothing had named were opened since the last listing was planned.
    unnamed: usize,
    listings: u32,
}

impl State for Table {
    fn heap_bytes(&self) -> usize {
        self.key_bytes + 96 * self.files.len() + self.latest.iter().map(String::capacity).sum::<usize>()
    }
}

impl Table {
    /// The file with this key, which is a new one if nothing had named it.
    fn file(&mut self, key: &str) -> &mut File {
        if !self.files.contains_key(key) {
            if self.files.len() == MAX_FILES {
                // Listings bring back the names around those that are opened.
                self.files.clear();
                self.key_bytes = 0;
            }
            self.key_bytes += key.len();
        }
        self.files.entry(key.to_owned()).or_default()
    }

    fn take_log(&mut self, named: &[Named]) {
        for named in named.iter().filter(|named| Format::of(&named.key) == Format::Footer) {
            let file = self.file(&named.key);
            file.size = named.size;
            // Commits are parsed in any order, and a file is hardly ever added again.
            file.is_removed |= named.is_removed;
        }
    }

    fn take_listing(&mut self, page: &Listing) {
        self.unnamed = 0;
        // A listing of the table's own directory also has the checkpoints in its log.
        for (name, size) in fetchable(page).filter(|(name, _)| !is_commit_log(name.key())) {
            if Format::of(name.key()) == Format::Footer {
                self.file(name.key()).size = Some(size);
            }
        }
    }

    /// Starts over if another query has begun.
    fn follow(&mut self, query: u32, now: Instant) {
        let has_paused = self.last_opened.is_some_and(|last| now > last + SCAN_TTL);
        if has_paused {
            self.listings = 0;
            self.unnamed = 0;
        }
        if has_paused || self.query != query {
            self.query = query;
            self.last_opened = None;
            self.latest.clear();
            self.opened = 0;
            for file in self.files.values_mut() {
                file.is_opened = false;
                file.is_planned = false;
            }
        }
    }

    /// Notes that the query opens a file. False if it had done so before.
    fn open(&mut self, key: &str, now: Instant) -> bool {
        self.last_opened = Some(now);
        self.unnamed += usize::from(!self.files.contains_key(key));
        let file = self.file(key);
        file.has_footer = true;
        if std::mem::replace(&mut file.is_opened, true) {
            return false;
        }
        if self.latest.len() == MAX_KEYS {
            self.latest.remove(0);
        }
        self.latest.push(key.to_owned());
        self.opened += 1;
        true
    }

    /// The prefix to list, if a listing is due.
    fn listing(&mut self) -> Option<&str> {
        // Each further listing needs twice as many opened files first, so listings that do not help stay rare.
        if self.unnamed < FILES_TO_LIST << self.listings || self.latest.len() < FILES_TO_LIST {
            return None;
        }
        self.unnamed = 0;
        self.listings += 1;
        Some(self.common_prefix())
    }

    /// It covers no partition that the query left out. It ends at a separator, since random names may begin alike.
    fn common_prefix(&self) -> &str {
        let key = self.latest.last().map_or("", String::as_str);
        let mut prefixes = key.rmatch_indices(['/', '=', '-']).map(|(at, _)| &key[..=at]);
        let is_common = |prefix: &&str| self.latest.iter().all(|each| each.starts_with(prefix));
        prefixes.find(is_common).unwrap_or_default()
    }

    fn has_few_files(&self) -> bool {
        let mut current = self.files.values().filter(|file| !file.is_removed);
        current.nth(FEW_FILES).is_none()
    }

    /// The keys of the files to open next.
    fn next_files(&self) -> Vec<String> {
        let has_few_files = self.has_few_files();
        let prefix = if has_few_files { "" } else { self.common_prefix() };
        let from_prefix = self.files.range::<str, _>((Included(prefix), Unbounded));
        let in_scope = from_prefix.take_while(|(key, _)| key.starts_with(prefix));
        let current = in_scope.filter(|(_, file)| !file.is_removed);
        let is_scan = self.opened >= FILES_TO_LIST && current.clone().nth(SCAN_SHARE * self.opened).is_none();
        let count = match (has_few_files, is_scan) {
            (true, _) => FEW_FILES,
            (false, true) => LISTED_GROWTH,
            (false, false) => 0,
        };
        let waiting = current.filter(|(_, file)| !file.is_opened && !file.is_planned);
        waiting.take(count).map(|(key, _)| key.clone()).collect()
    }

    /// Plans the files that the query is expected to open next, with the last `tail` bytes of each at least.
    fn plan(&mut self, seen: &Observation<'_>, tail: u64, plans: &mut Vec<Plan>) {
        if tail > self.tail {
            self.files.values_mut().for_each(|file| file.is_planned = false);
        }
        self.tail = tail;
        for key in self.next_files() {
            let file = self.file(&key);
            file.is_planned = true;
            let had_footer = std::mem::replace(&mut file.has_footer, true);
            let plan = match (file.size, seen.profile.opening) {
                // Its footer would say which columns to fetch, but a small file is quicker fetched whole.
                (Some(size), Some(opening))
                    if !had_footer && (opening != Opening::Footer || size <= seen.profile.dense_bytes()) =>
                {
                    seen.open(&key, size, opening).map(|plan| plan.of_size(size))
                }
                (Some(size), _) if tail == 0 && size >= 16 * LIKELY_TAIL_READ && self.files.len() <= TRIAL as usize => {
                    end_of(seen, &key, size, LIKELY_TAIL_READ)
                }
                (size, _) => end_of(seen, &key, size.unwrap_or(u64::MAX), tail),
            };
            plans.extend(plan);
        }
    }
}

fn end_of(seen: &Observation<'_>, key: &str, size: u64, tail: u64) -> Option<Plan> {
    let name = Name::new(seen.name.bucket(), key).ok()?;
    // A second request for what is left would cost more than those bytes.
    let length = if size <= 2 * tail { size.max(1) } else { tail };
    let index = seen.profile.index_bytes();
    let fetch = if length <= index {
        Fetch::Tail(ByteRange::Suffix(index))
    } else {
        Fetch::Open(ByteRange::Suffix(length))
    };
    Some(Plan::new(name, fetch).of_size(size).borrowing())
}

pub struct Tables {
    tables: Recent<Table>,
    /// How much of a file's end a client last asked for, in any table. That depends on the engine, not on the table.
    usual_tail: AtomicU64,
}

impl Tables {
    pub fn new() -> Self {
        Self {
            tables: Recent::new(SCAN_BYTES),
            usual_tail: AtomicU64::new(0),
        }
    }

    fn tail(&self, seen: &Observation<'_>) -> u64 {
        match seen.profile.tail_read {
            0 => self.usual_tail.load(Relaxed),
            length => {
                self.usual_tail.store(length, Relaxed);
                length
            }
        }
    }

    fn opened(&self, seen: &Observation<'_>, plans: &mut Vec<Plan>) {
        let key = seen.name.key();
        if !seen.limits.is_write_once || seen.place.is_some() || Format::of(key) != Format::Footer {
            return;
        }
        let tail = self.tail(seen);
        self.tables.with(seen.dataset, |table| {
            let now = Instant::now();
            table.follow(seen.profile.query, now);
            // Several files may have been opened by the time that a listing has come, so reads of data count too.
            let has_missed = matches!(seen.what, What::Read(read) if !read.was_cached);
            if table.open(key, now) || has_missed || tail > table.tail {
                let prefix = table
                    .listing()
                    .and_then(|prefix| Name::new(seen.name.bucket(), prefix).ok());
                plans.extend(prefix.map(|prefix| Plan::new(prefix, Fetch::Names)));
                table.plan(seen, tail, plans);
            }
        });
    }
}

impl Predictor for Tables {
    fn predict(&self, seen: &Observation<'_>, plans: &mut Vec<Plan>) {
        match seen.what {
            What::GetArrived(_) | What::HeadArrived | What::HeadAnswered | What::Read(_) => self.opened(seen, plans),
            What::Named(named) => self.tables.with(seen.dataset, |table| {
                table.follow(seen.profile.query, Instant::now());
                table.take_log(named);
                table.plan(seen, self.tail(seen), plans);
            }),
            What::Found(Finding::Names(page)) => self.tables.with(seen.dataset, |table| {
                table.take_listing(page);
                table.plan(seen, self.tail(seen), plans);
            }),
            _ => {}
        }
    }

    /// All of a small table's files are opened before any is read.
    fn patience(&self) -> Option<u32> {
        Some(PATIENCE.max(4 * FEW_FILES as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listings(table: &mut Table, keys: impl IntoIterator<Item = impl AsRef<str>>, now: Instant) -> Vec<String> {
        let mut open = |key: &str| {
            table.follow(0, now);
            table.open(key, now);
            table.listing().map(str::to_owned)
        };
        keys.into_iter().filter_map(|key| open(key.as_ref())).collect()
    }

    #[test]
    fn only_what_the_opened_files_have_in_common_is_listed() {
        let listed = |keys: [&str; 3]| listings(&mut Table::default(), keys, Instant::now());
        assert_eq!(listed(["t/part-0-ab", "t/part-0-ac", "t/part-0-ab"]), [""; 0]);
        assert_eq!(listed(["t/part-0-ab", "t/part-0-ac", "t/part-0-ad"]), ["t/part-0-"]);
        assert_eq!(listed(["t/d=5-11/a", "t/d=5-12/a", "t/d=5-12/b"]), ["t/d=5-"]);
    }

    #[test]
    fn listings_that_do_not_help_grow_rare_until_the_next_scan() {
        let mut table = Table::default();
        let keys = |files: std::ops::Range<u32>| files.map(|file| format!("t/{file}"));
        let now = Instant::now();
        assert_eq!(listings(&mut table, keys(0..10_000), now).len(), 11);
        assert_eq!(listings(&mut table, keys(10_000..10_003), now + 2 * SCAN_TTL).len(), 1);
    }
}
