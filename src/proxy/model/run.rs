//! Runs seeds, and counts what they covered.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;
use std::{panic, thread};

use parking_lot::Mutex;
use prometheus::core::Collector;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::balancer::Balancer;
use super::client::{self, Session};
use super::history::{History, Principal, Question};
use super::promises::waste;
use super::random::{one_in, pick};
use super::store::Store;
use super::world::{Clock, Dataset, STRIPE, World};
use super::{lake, promises};
use crate::cache::Link;
use crate::config::Config;
use crate::metrics::Metrics;
use crate::proxy::Proxy;
use crate::upstream;

/// Longer than any timer of the proxy or the store.
const QUIET: Duration = Duration::from_secs(600);
const MOST_FAILURES: usize = 5;

/// How often each kind of answer was checked.
type Coverage = BTreeMap<String, u64>;

#[test]
fn on_a_paused_clock() {
    let answers = [
        "HIT",
        "REVALIDATED",
        "PARTIAL",
        "MISS",
        "STALE",
        "BYPASS",
        "304",
        "403",
        "404",
        "412",
        "416",
        "503",
    ];
    let events = [
        "broken",
        "across a stripe",
        "Parquet",
        "listing",
        "page ahead",
        "over half of the waste bound",
    ];
    run_seeds(Clock::Paused, 1, 0..300, &[&answers[..], &events[..]].concat());
}

#[test]
fn on_several_threads() {
    run_seeds(Clock::Real, 1, 0..40, &["HIT", "MISS", "404", "listing"]);
}

#[test]
fn with_a_shared_cache() {
    let outcomes = ["used", "own", "declined", "differs", "slow", "failed", "skipped"];
    run_seeds(Clock::Paused, 3, 0..200, &outcomes);
}

fn run_seeds(clock: Clock, nodes: usize, usual_seeds: Range<u64>, must_cover: &[&str]) {
    let chosen = chosen_seeds();
    let seeds = Mutex::new(chosen.clone().unwrap_or(usual_seeds));
    let failed = Mutex::new(Vec::new());
    let coverage = Mutex::new(Coverage::new());
    let next_seed = || {
        if failed.lock().len() >= MOST_FAILURES {
            return None;
        }
        seeds.lock().next()
    };
    let work = || {
        while let Some(seed) = next_seed() {
            let Some(covered) = run_seed(seed, clock, nodes) else {
                eprintln!("seed {seed} failed: run it again with MODEL_SEEDS={seed}\n");
                failed.lock().push(seed);
                continue;
            };
            let mut coverage = coverage.lock();
            for (kind, count) in covered {
                *coverage.entry(kind).or_default() += count;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failed = failed.into_inner();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    let coverage = coverage.into_inner();
    println!("checked: {coverage:?}");
    if chosen.is_none() {
        for kind in must_cover {
            assert!(
                coverage.contains_key(*kind),
                "no answer was {kind}, so that went unchecked"
            );
        }
    }
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("MODEL_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("MODEL_SEEDS is a number, or FROM..TO");
    Some(match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    })
}

thread_local! {
    /// Shared by the threads of one seed, since the runtime swallows the panics of the proxy's own tasks.
    static HAS_PANICKED: RefCell<Arc<AtomicBool>> = RefCell::default();
}

/// `None` if anything panicked.
fn run_seed(seed: u64, clock: Clock, nodes: usize) -> Option<Coverage> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            _ = HAS_PANICKED.try_with(|flag| flag.borrow().store(true, Relaxed));
            report(panic);
        }));
    });
    let has_panicked = Arc::new(AtomicBool::new(false));
    HAS_PANICKED.set(has_panicked.clone());
    fastrand::seed(seed);
    // Far longer than the slowest seed that makes progress.
    let hang = match clock {
        Clock::Paused => Duration::from_secs(1_000_000),
        Clock::Real => QUIET,
    };
    let covered = panic::catch_unwind(|| {
        let run = async {
            timeout(hang, run(seed, clock, nodes))
                .await
                .expect("a request never ended")
        };
        runtime(clock, has_panicked.clone()).block_on(run)
    });
    if has_panicked.load(Relaxed) {
        return None;
    }
    covered.ok()
}

fn runtime(clock: Clock, has_panicked: Arc<AtomicBool>) -> Runtime {
    let mut builder = match clock {
        Clock::Paused => Builder::new_current_thread(),
        Clock::Real => Builder::new_multi_thread(),
    };
    builder
        .worker_threads(4)
        .enable_time()
        .start_paused(clock == Clock::Paused)
        .on_thread_start(move || HAS_PANICKED.set(has_panicked.clone()))
        .build()
        .unwrap()
}

async fn run(seed: u64, clock: Clock, nodes: usize) -> Coverage {
    let world = Arc::new(World::draw(seed, clock, nodes));
    let config = world.draw_config();
    for key in 0..world.keys.len() {
        if world.dataset == Dataset::Lake {
            lake::fill(&world, key);
        } else {
            client::write_around(&world, key);
        }
    }
    if clock == Clock::Paused && fastrand::bool() {
        // A listing confirms no head that was learned within its object's last second, so half of the seeds wait that out.
        sleep(Duration::from_secs(5)).await;
    }
    // With a disk tier, a first proxy fills the disk, and the second one finds it warm and perhaps damaged.
    if world.disk.is_some() {
        close(&world, &serve(&world, &config).await).await;
        for _ in 0..fastrand::u8(..3) {
            world.damage_disk();
        }
        let mut history = world.history.lock();
        history.restarted = history.stamp();
    }
    let proxies = serve(&world, &config).await;
    world.pause(QUIET).await;
    world.is_calm.store(true, Relaxed);
    let session = Session {
        world: world.clone(),
        node: 0,
        proxy: proxies[0].clone(),
        principal: Principal::Proxy,
    };
    for &key in world.used.iter().take(6) {
        let question = Question {
            key,
            ..Question::default()
        };
        client::read(&session, question).await;
    }
    close(&world, &proxies).await;
    let history = world.history.lock();
    promises::check(&world, &history);
    let mut coverage = coverage(&world, &history);
    for (node, proxy) in proxies.iter().enumerate() {
        if waste::check(&world, &history, node) > 0.5 {
            coverage.insert("over half of the waste bound".into(), 1);
        }
        let families = proxy.metrics.shared_cache_requests.collect();
        for series in families.iter().flat_map(|family| family.get_metric()) {
            let outcome = series.get_label()[0].value();
            *coverage.entry(outcome.into()).or_default() += series.get_counter().get_value() as u64;
        }
    }
    coverage
}

/// Only the first node has the disk tier, if there is one.
async fn start(world: &Arc<World>, config: &Config) -> Vec<Arc<Proxy>> {
    let nodes = world.nodes;
    let mut config = config.clone();
    let mut proxies = Vec::new();
    for node in 0..nodes {
        let metrics = Arc::new(Metrics::new().unwrap());
        let store = upstream::with_layers(Arc::new(Store(world.clone(), node)), "model", &metrics);
        let proxy = Proxy::new(&config, vec![store], metrics).await.unwrap();
        if one_in(2) {
            // The fences get room for one range of names or a few, so that they have to merge.
            proxy.cache.shrink_fences(pick([0, 400, 1000]));
        }
        proxies.push(proxy);
        config.cache.disk = None;
    }
    if nodes > 1 {
        let (fault_odds, ignores_stripes) = (pick([None, Some(40), Some(12), Some(5)]), one_in(4));
        for (node, proxy) in proxies.iter().enumerate() {
            let balancer = Balancer {
                world: world.clone(),
                node,
                nodes: proxies.iter().map(Arc::downgrade).collect(),
                fault_odds,
                ignores_stripes,
            };
            proxy.use_shared_cache(Arc::new(balancer), Link::Plain);
        }
    }
    proxies
}

/// Starts the proxies, and lets a few clients use them.
async fn serve(world: &Arc<World>, config: &Config) -> Vec<Arc<Proxy>> {
    let nodes = world.nodes;
    let proxies = start(world, config).await;
    let (clients, actions) = match (world.clock, world.dataset) {
        (_, Dataset::Large) => (2..=3, 5..12),
        (_, Dataset::Crowded) => (1..=1, 8..16),
        (_, Dataset::Lake) => (1..=2, 2..5),
        (_, Dataset::Paged) => (2..=4, 4..10),
        (Clock::Paused, _) => (1..=6, 5..20),
        (Clock::Real, _) => (3..=6, 5..20),
    };
    let mut running = JoinSet::new();
    // Each further node has a client more.
    for client in 0..usize::from(fastrand::u8(clients)) + nodes - 1 {
        let node = client % nodes;
        let session = Session {
            world: world.clone(),
            node,
            proxy: proxies[node].clone(),
            principal: *fastrand::choice(&world.principals).unwrap(),
        };
        let actions = fastrand::u8(actions.clone());
        running.spawn(async move {
            for _ in 0..actions {
                client::act(&session).await;
            }
        });
    }
    running.join_all().await;
    proxies
}

async fn close(world: &World, proxies: &[Arc<Proxy>]) {
    let deadline = Instant::now() + QUIET / 2;
    world.pause(QUIET).await;
    for proxy in proxies {
        if world.clock == Clock::Real {
            // The pages ahead of a client that has left would be kept for seconds.
            proxy.cache.end_long_listings();
        }
        while proxy.cache.bytes_in_transit() > 0 {
            assert!(Instant::now() < deadline, "the memory budget did not return to zero");
            world.pause(QUIET).await;
        }
        proxy.close().await;
    }
}

fn coverage(world: &World, history: &History) -> Coverage {
    let mut coverage = Coverage::new();
    let mut count = |kind: &str| *coverage.entry(kind.into()).or_default() += 1;
    for read in &history.reads {
        let Some(reply) = &read.reply else { continue };
        match reply.status {
            _ if reply.is_broken => count("broken"),
            200 | 206 => count(&reply.cache),
            status => count(&status.to_string()),
        }
        if let (206, Some(content), Some(range)) = (reply.status, reply.content, read.question.range) {
            if range
                .resolve(content.size)
                .is_some_and(|span| span.start < STRIPE && span.end > STRIPE)
            {
                count("across a stripe");
            }
            if content.as_parquet().is_some() {
                count("Parquet");
            }
        }
    }
    for listing in history.listings.iter().filter(|listing| listing.entries.is_some()) {
        count("listing");
        if listing.has_age && !listing.is_stale && world.settings.ages(&listing.prefix).absence.is_zero() {
            count("page ahead");
        }
    }
    coverage
}
