//! The model test: random clients use the real proxy over a faulty store, on a paused clock, and what they saw is
//! checked against a plain history. One seed draws the settings, the workload and the faults.
//!
//! `MODEL_SEEDS=0..100000 cargo test --release --lib model` runs other seeds, and `MODEL_SEEDS=7` a single one.

mod client;
mod history;
mod promises;
mod store;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, panic};

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::client::Client;
use self::history::{History, LARGEST, Question, Reply};
use self::store::{Quirks, Store};
use super::Proxy;
use crate::config::{self, Config, FOREVER, Freshness};
use crate::metrics::Metrics;
use crate::upstream;

const QUICK_SEEDS: Range<u64> = 0..100;
const BUCKET: &str = "lake";
const KEYS: [&str; 6] = [
    "a/0.bin",
    "a/1.parquet",
    "a/2.parquet",
    "a/3.parquet",
    "a/4.parquet",
    "b/5",
];
/// Longer than any timer of the proxy or the store.
const QUIET: Duration = Duration::from_secs(600);
/// Far longer than the slowest run that makes progress.
const HANG: Duration = Duration::from_secs(100_000);

/// Everything of a run but the proxy.
struct World {
    keys: Vec<String>,
    /// The size that each key's objects usually have, and never exceed.
    sizes: Vec<u64>,
    quirks: Quirks,
    /// The store has stopped failing.
    is_calm: AtomicBool,
    history: Mutex<History>,
    disk: Option<TempDir>,
}

impl World {
    fn draw() -> Self {
        let keys = Vec::from_iter(KEYS[..fastrand::usize(2..=KEYS.len())].iter().map(ToString::to_string));
        let largest = if one_in(300) {
            LARGEST
        } else {
            pick([100, 20_000, 70_000, 70_000, 70_000, 800_000])
        };
        let quirks = Quirks {
            ignores_conditions: one_in(6),
            ignores_range: one_in(10),
            longest_delay_ms: pick([0, 3, 40, 40, 700]),
            fault_odds: pick([None, Some(30), Some(8), Some(4)]),
            has_outages: one_in(3),
        };
        Self {
            sizes: (0..keys.len())
                .map(|key| fastrand::u64(1..=largest >> key.min(3)))
                .collect(),
            quirks,
            is_calm: quirks.fault_odds.is_none().into(),
            history: Mutex::new(History::new(keys.len())),
            disk: one_in(25).then(|| TempDir::new().unwrap()),
            keys,
        }
    }

    fn draw_config(&self) -> Config {
        let seconds = Duration::from_secs;
        let freshness = Freshness {
            max_age: pick([seconds(0), seconds(0), seconds(0), seconds(2), FOREVER]),
            range_max_age: pick([seconds(0), seconds(1), seconds(10), seconds(10), FOREVER]),
            stale_if_error: pick([seconds(0), seconds(20)]),
            ..Freshness::default()
        };
        let capacity = pick([200 << 10, 1 << 20, 64 << 20]);
        let disk = self.disk.as_ref().map(|folder| config::Disk {
            paths: vec![folder.path().into()],
            capacity,
        });
        let memory = pick([
            2 << 10,
            64 << 10,
            1 << 20,
            if disk.is_some() { 16 << 10 } else { 32 << 20 },
        ]);
        let cache = config::Cache {
            memory,
            disk,
            ..Default::default()
        };
        let prefetch = config::Prefetch {
            enabled: !one_in(5),
            ..Default::default()
        };
        Config {
            cache,
            freshness,
            prefetch,
            upstreams: vec![config::Upstream::default()],
            ..Config::default()
        }
    }

    fn key_number(&self, key: &str) -> usize {
        self.keys.iter().position(|each| each == key).unwrap()
    }

    /// Flips, cuts or deletes one of the disk tier's files, which its writer may have deleted just now.
    fn damage_disk(&self) {
        let Some(Ok(files)) = self
            .disk
            .as_ref()
            .map(|disk| fs::read_dir(disk.path().join("nearside-cache")))
        else {
            return;
        };
        let mut paths = Vec::from_iter(files.flatten().map(|file| file.path()));
        paths.sort();
        let Some(path) = fastrand::choice(paths) else { return };
        let Ok(file) = fs::File::options().write(true).open(&path) else {
            return;
        };
        let position = fastrand::u64(..=file.metadata().unwrap().len());
        _ = match fastrand::u8(..4) {
            0 => fs::remove_file(path),
            1 => file.set_len(position),
            _ => file.write_all_at(b"\xa5\x5a", position),
        };
    }
}

fn one_in(odds: u32) -> bool {
    fastrand::u32(..odds) == 0
}

fn pick<T, const N: usize>(choices: [T; N]) -> T {
    fastrand::choice(choices).unwrap()
}

/// Even with no time passing, others may get a turn.
async fn pause(duration: Duration) {
    if !duration.is_zero() {
        sleep(duration).await;
    } else if one_in(2) {
        tokio::task::yield_now().await;
    }
}

/// Gives the kind of each answer.
async fn run() -> Vec<String> {
    let world = Arc::new(World::draw());
    let config = world.draw_config();
    // A disk tier gets a second life, in which it is warm and damaged.
    for lives_left in (0..if world.disk.is_some() { 2 } else { 1 }).rev() {
        let metrics = Arc::new(Metrics::new().unwrap());
        let store = upstream::with_layers(Arc::new(Store(world.clone())), "model", &metrics);
        let proxy = Proxy::new(&config, vec![store], metrics).await.unwrap();
        let client = Arc::new(Client {
            world: world.clone(),
            proxy: proxy.clone(),
        });
        let absent = Vec::from_iter((0..world.keys.len()).filter(|key| world.history.lock().states[*key].len() == 1));
        absent.into_iter().for_each(|key| client.write_around(key));
        let clients = JoinSet::from_iter((0..fastrand::u8(1..=6)).map(|_| {
            let client = client.clone();
            async move {
                for _ in 0..fastrand::u8(5..20) {
                    client.act().await;
                }
            }
        }));
        clients.join_all().await;
        sleep(QUIET).await;
        if lives_left == 0 {
            world.is_calm.store(true, Relaxed);
            for key in 0..world.keys.len() {
                client
                    .read(Question {
                        key,
                        ..Question::default()
                    })
                    .await;
            }
            sleep(QUIET).await;
        }
        assert_eq!(proxy.cache.bytes_in_transit(), 0, "the budget did not return to zero");
        proxy.close().await;
        (0..fastrand::u8(..3)).for_each(|_| world.damage_disk());
    }
    let history = world.history.lock();
    promises::check(&history, &config.freshness, world.quirks);
    let kind = |reply: &Reply| match reply.status {
        _ if reply.is_broken => "broken".into(),
        200 | 206 => reply.cache.clone(),
        status => status.to_string(),
    };
    history
        .reads
        .iter()
        .filter_map(|read| read.reply.as_ref())
        .map(kind)
        .collect()
}

thread_local! {
    /// The runtime swallows the panics of the proxy's own tasks.
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

fn passes(seed: u64, answers: &mut BTreeMap<String, u64>) -> bool {
    HAS_PANICKED.set(false);
    fastrand::seed(seed);
    let kinds = panic::catch_unwind(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        runtime.block_on(async { timeout(HANG, run()).await.expect("a request never ended") })
    });
    kinds
        .into_iter()
        .flatten()
        .for_each(|kind| *answers.entry(kind).or_default() += 1);
    if HAS_PANICKED.get() {
        eprintln!("seed {seed} failed: run it again with MODEL_SEEDS={seed}\n");
    }
    !HAS_PANICKED.get()
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("MODEL_SEEDS") else {
        return QUICK_SEEDS;
    };
    let number = |text: &str| text.parse::<u64>().expect("MODEL_SEEDS is a number, or FROM..TO");
    text.split_once("..").map_or_else(
        || number(&text)..number(&text) + 1,
        |(from, to)| number(from)..number(to),
    )
}

#[test]
fn every_promise_holds_under_random_use_and_faults() {
    const MOST_FAILURES: usize = 10;
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.set(true);
        report(panic);
    }));
    let mut answers = BTreeMap::new();
    let failed = Vec::from_iter(seeds().filter(|seed| !passes(*seed, &mut answers)).take(MOST_FAILURES));
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    println!("answers: {answers:?}");
    for kind in [
        "HIT",
        "REVALIDATED",
        "PARTIAL",
        "MISS",
        "STALE",
        "304",
        "404",
        "412",
        "416",
        "503",
        "broken",
    ] {
        assert!(
            answers.contains_key(kind) || seeds() != QUICK_SEEDS,
            "no answer was {kind}, so that went unchecked"
        );
    }
}
