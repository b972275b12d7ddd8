//! Everything that a seed draws but the proxy: the keys, the store's habits, the settings and the history.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::content::{Content, LARGEST};
use super::history::{History, Principal, Right};
use super::lake;
use super::random::{one_in, pick};
use super::settings::Settings;
use crate::config::{self, Config};

/// The proxy cuts a long read into separate fetches at multiples of this.
pub const STRIPE: u64 = 8 << 20;
/// On a real clock no pause is longer, so that seeds are quick and events overlap.
const LONGEST_REAL_PAUSE: Duration = Duration::from_millis(12);
const UUID: &str = "0b5c2f0e-9d1a-4c57-8a3e-5f6d7c8b9a01";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// One thread, on which hours cost nothing and a seed replays.
    Paused,
    /// Several threads, which may overtake each other between any two statements.
    Real,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dataset {
    /// Files of any kind, in two directories.
    Files,
    /// Write-once files and a commit log.
    Table,
    /// Enough small objects that a listing costs less than revalidating each.
    TrainingSet,
    /// Objects longer than a stripe.
    Large,
    /// A few objects in use, among so many that a page takes long to parse.
    Crowded,
    /// Directories of which clients read only a part, so that much of what could be prefetched would be wasted.
    Lake,
    /// Enough names for a listing of dozens of pages, which clients take while others write.
    Paged,
}

/// How a store's listings trail its writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lag {
    None,
    /// A name that was written lately is left out.
    Omits(Duration),
    /// Each name is shown as it was up to this long ago. No proxy can tell, so answers may be that much older.
    Trails(Duration),
}

#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    pub ignores_conditions: bool,
    pub ignores_range: bool,
    pub longest_delay_ms: u64,
    /// Wherever the store could fail, it does so once in this many times.
    pub fault_odds: Option<u32>,
    /// The store fails throughout two seconds of every eight, which is longer than the proxy retries.
    pub has_outages: bool,
    pub changes_rights: bool,
    pub lag: Lag,
    pub page_size: usize,
}

pub struct Key {
    pub name: String,
    /// The size that its objects usually have.
    pub size: u64,
    pub is_parquet: bool,
}

pub struct World {
    pub clock: Clock,
    /// How many proxies there are. Several make up a shared cache.
    pub nodes: usize,
    pub dataset: Dataset,
    /// In the order of listings.
    pub keys: Vec<Key>,
    /// The keys that clients use, the busiest first.
    pub used: Vec<usize>,
    pub principals: Vec<Principal>,
    pub quirks: Quirks,
    pub settings: Settings,
    /// Memory is emptied again and again.
    pub is_forgetful: bool,
    /// The store has stopped failing.
    pub is_calm: AtomicBool,
    /// The last byte of a listing has just left the store.
    pub page_sent: Notify,
    pub history: Mutex<History>,
    pub disk: Option<TempDir>,
}

impl World {
    /// The costly datasets are chosen by the seed's number, not at random, so that any hundred seeds include each.
    pub fn draw(seed: u64, clock: Clock, nodes: usize) -> Self {
        let dataset = match (clock, seed % 100) {
            (_, 99) => Dataset::Large,
            (Clock::Real, number) if number % 2 == 0 => Dataset::Crowded,
            (_, number) if number % 8 == 1 => Dataset::TrainingSet,
            (Clock::Paused, number) if number % 8 == 5 => Dataset::Lake,
            (_, number) if number % 8 == 7 => Dataset::Paged,
            _ => pick([Dataset::Files, Dataset::Files, Dataset::Table]),
        };
        let (keys, used) = draw_keys(dataset);
        let quirks = draw_quirks(clock, dataset);
        let unit = match clock {
            Clock::Paused => Duration::from_secs(1),
            Clock::Real => pick([Duration::from_millis(5), Duration::from_secs(1), Duration::from_secs(1)]),
        };
        let mut principals = vec![Principal::Proxy];
        let has_disk = seed % 37 == 3 && dataset != Dataset::Lake;
        for principal in [Principal::Payer, Principal::Team] {
            // The views of several principals share one record on disk.
            if one_in(if has_disk { 2 } else { 5 }) {
                principals.push(principal);
            }
        }
        Self {
            clock,
            nodes,
            dataset,
            used,
            principals,
            quirks,
            settings: Settings::draw(unit),
            is_forgetful: has_disk || one_in(4),
            is_calm: quirks.fault_odds.is_none().into(),
            page_sent: Notify::new(),
            history: Mutex::new(History::new(keys.len())),
            disk: has_disk.then(|| TempDir::new().unwrap()),
            keys,
        }
    }

    pub fn draw_config(&self) -> Config {
        let mut config = Config {
            freshness: self.settings.freshness.clone(),
            rules: self.settings.rules(),
            upstreams: vec![config::Upstream::default()],
            ..Config::default()
        };
        config.prefetch.enabled = self.dataset == Dataset::Lake || !one_in(5);
        config.cache.memory = match self.dataset {
            Dataset::Files | Dataset::Table => pick([2 << 10, 64 << 10, 1 << 20, 32 << 20]),
            Dataset::TrainingSet | Dataset::Large => pick([64 << 10, 1 << 20, 32 << 20, 32 << 20]),
            Dataset::Crowded | Dataset::Paged => 32 << 20,
            Dataset::Lake => pick([32 << 20, 256 << 20]),
        };
        if let Some(directory) = &self.disk {
            config.cache.memory = config.cache.memory.min(pick([16 << 10, 1 << 20]));
            config.cache.disk = Some(config::Disk {
                paths: vec![directory.path().into()],
                capacity: pick([200 << 10, 1 << 20, 64 << 20, 64 << 20]),
                for_small_objects: None,
            });
        }
        config
    }

    /// A pause of zero sometimes yields, so that other tasks can come between two steps.
    pub async fn pause(&self, duration: Duration) {
        if !duration.is_zero() {
            sleep(self.shorten(duration)).await;
        } else if one_in(2) {
            tokio::task::yield_now().await;
        }
    }

    pub fn shorten(&self, pause: Duration) -> Duration {
        match self.clock {
            Clock::Paused => pause,
            Clock::Real => pause.min(LONGEST_REAL_PAUSE),
        }
    }

    pub fn key_number(&self, name: &str) -> Option<usize> {
        self.keys.binary_search_by(|key| key.name.as_str().cmp(name)).ok()
    }

    /// The keys that start with `prefix` and sort after `after`.
    pub fn keys_under(&self, prefix: &str, after: &str) -> Range<usize> {
        let start = self
            .keys
            .partition_point(|key| key.name.as_str() < prefix || key.name.as_str() <= after);
        start..start + self.keys[start..].partition_point(|key| key.name.starts_with(prefix))
    }

    /// The key's directory, with its trailing slash.
    pub fn directory_of(&self, key: usize) -> &str {
        self.keys[key].name.trim_end_matches(|letter| letter != '/')
    }

    pub fn rights_to_read(&self, key: usize) -> [Right; 2] {
        [Right::ReadDirectory(self.directory_of(key).into()), Right::ReadKey(key)]
    }

    /// The content of one of the key's last three states.
    pub fn earlier_content(&self, key: usize) -> Option<Content> {
        let history = self.history.lock();
        history.states[key].iter().rev().nth(fastrand::usize(..3))?.content
    }

    pub fn new_content(&self, key: usize) -> Content {
        let Key { size, is_parquet, .. } = self.keys[key];
        match self.earlier_content(key) {
            Some(earlier) if one_in(4) => earlier,
            _ if one_in(30) => Content::noise(0),
            _ if is_parquet && !one_in(8) => Content::parquet(size),
            _ => Content::noise(pick([size, size, fastrand::u64(..=size)])),
        }
    }

    /// Flips, cuts or deletes one of the disk tier's files, which its writer may have deleted just now.
    pub fn damage_disk(&self) {
        let Some(disk) = &self.disk else { return };
        let Some(path) = fastrand::choice(files_under(disk.path())) else {
            return;
        };
        let Ok(file) = fs::File::options().write(true).open(&path) else {
            return;
        };
        self.history.lock().is_disk_damaged = true;
        let position = fastrand::u64(..=file.metadata().unwrap().len());
        _ = match fastrand::u8(..4) {
            0 => fs::remove_file(path),
            1 => file.set_len(position),
            _ => file.write_all_at(b"\xa5\x5a", position),
        };
    }
}

/// All keys, and which of them clients use.
fn draw_keys(dataset: Dataset) -> (Vec<Key>, Vec<usize>) {
    let mut names: Vec<String> = match dataset {
        Dataset::Files => {
            let names = [
                "a/0.bin",
                "a/1.parquet",
                "a/2.parquet",
                "a/3.parquet",
                "a/4.parquet",
                "b/5",
            ];
            names[..fastrand::usize(2..=names.len())]
                .iter()
                .map(ToString::to_string)
                .collect()
        }
        Dataset::Table => {
            let parts = (0..fastrand::u8(2..5)).map(|part| format!("t/part-{part:05}-{UUID}-c000.snappy.parquet"));
            parts.chain([format!("t/_delta_log/{:020}.json", 1)]).collect()
        }
        Dataset::TrainingSet => (0..fastrand::u8(30..50))
            .map(|number| format!("a/{number:03}.jpg"))
            .collect(),
        Dataset::Lake => {
            let keys = lake::draw_keys();
            let used = (0..keys.len()).collect();
            return (keys, used);
        }
        Dataset::Paged => {
            let data = (0..fastrand::u8(30..90)).map(|number| format!("a/{number:02}.jpg"));
            let log = (0..pick([0, 0, 6])).map(|number| format!("a/4/_delta_log/{number:020}.json"));
            data.chain(log).collect()
        }
        Dataset::Large => vec!["a/0.bin".into(), "a/1.bin".into()],
        Dataset::Crowded => (0..16).map(|number| format!("a/{number:x}.bin")).collect(),
    };
    let used = names.clone();
    if dataset == Dataset::Crowded {
        names.extend((0..pick([100, 300])).map(|number| format!("a/-{number:04}")));
    }
    names.sort();
    let largest = match dataset {
        Dataset::Files | Dataset::Table => pick([100, 20_000, 70_000, 70_000, 70_000, 800_000]),
        _ => 2000,
    };
    let key = |name: &String| Key {
        name: name.clone(),
        size: match dataset {
            Dataset::Large => fastrand::u64(STRIPE + 1..=LARGEST),
            _ => fastrand::u64(1..=largest),
        },
        is_parquet: name.ends_with(".parquet") || name == "b/5",
    };
    let used = used.iter().map(|name| names.binary_search(name).unwrap()).collect();
    (names.iter().map(key).collect(), used)
}

fn draw_quirks(clock: Clock, dataset: Dataset) -> Quirks {
    let lag = Duration::from_millis(pick([50, 3000]));
    let mut quirks = Quirks {
        ignores_conditions: one_in(6),
        ignores_range: one_in(10),
        longest_delay_ms: pick([0, 3, 40, 40, 700]),
        fault_odds: pick([None, None, Some(30), Some(8), Some(4)]),
        has_outages: one_in(3),
        changes_rights: one_in(3),
        lag: pick([
            Lag::None,
            Lag::None,
            Lag::None,
            Lag::None,
            Lag::Omits(lag),
            Lag::Trails(lag),
        ]),
        page_size: pick([1000, 1000, 1000, if dataset == Dataset::TrainingSet { 20 } else { 2 }]),
    };
    if clock == Clock::Real {
        // Retries back off in real time, and one lost write would keep its name uncached for the rest of the seed.
        let has_faults = quirks.fault_odds.is_some() && one_in(4);
        quirks.fault_odds = has_faults.then_some(50);
        quirks.has_outages = false;
        quirks.longest_delay_ms = pick([1, 4, 4]);
    }
    if dataset == Dataset::Lake {
        // The objects are large, so a store that sent all of one for every range would make the test slow.
        quirks.ignores_range = false;
        quirks.page_size = pick([1000, 20]);
    }
    if dataset == Dataset::Paged {
        quirks.page_size = pick([2, 3, 5]);
    }
    if dataset == Dataset::Crowded {
        quirks.page_size = 1000;
        quirks.longest_delay_ms = 12;
        quirks.fault_odds = None;
        quirks.changes_rights = false;
    }
    quirks
}

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let path = entry.path();
        if path.is_dir() {
            files.extend(files_under(&path));
        } else {
            files.push(path);
        }
    }
    files.sort();
    files
}
