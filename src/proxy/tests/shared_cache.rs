//! What a shared cache costs in time, on a paused clock. The model test covers what it may return.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::rig::{HOUR, MILLISECOND, MINUTE, Rig, SECOND, get, get_range, list, with_header};
use super::store::Store;
use crate::cache::Link;
use crate::proxy::Proxy;
use crate::s3::{Caller, Error, Identity, Name, Operation, Request, Response, stripe};
use crate::upstream::{Failure, Upstream};

const ROUND_TRIP: Duration = Duration::from_millis(50);

struct Way {
    to: Weak<Proxy>,
    delay: Mutex<Duration>,
    requests: AtomicUsize,
}

#[async_trait]
impl Upstream for Way {
    async fn send(&self, request: Request) -> Result<Response, Failure> {
        self.requests.fetch_add(1, Relaxed);
        let delay = *self.delay.lock();
        sleep(delay).await;
        let proxy = self.to.upgrade().ok_or_else(|| Error::unavailable("It is down."))?;
        Ok(proxy.handle(request).await.0)
    }
}

fn name(number: usize) -> String {
    format!("lake/set/{number:03}")
}

fn store(size: u64) -> Arc<Store> {
    Store::new((0..100).map(name), size).with_latency(ROUND_TRIP).into()
}

async fn node(store: &Arc<Store>) -> Rig {
    Rig::new(store.clone(), |config| config.prefetch.enabled = false).await
}

fn connect(from: &Rig, to: &Rig) -> Arc<Way> {
    let way = Arc::new(Way {
        to: Arc::downgrade(&to.proxy),
        delay: MILLISECOND.into(),
        requests: 0.into(),
    });
    from.proxy.use_shared_cache(way.clone(), Link::Plain);
    way
}

async fn round_trips(rig: &Rig, request: Request) -> u128 {
    let began = Instant::now();
    assert_eq!(rig.send(request).await.version(), 0);
    began.elapsed().as_millis() / ROUND_TRIP.as_millis()
}

fn gets(store: &Store) -> usize {
    let operations = store.take_operations();
    operations.iter().filter(|each| **each == Operation::GetObject).count()
}

#[tokio::test(start_paused = true)]
async fn a_cold_read_costs_one_round_trip_whether_another_node_answers_or_this_one_or_none() {
    let store = store(1 << 20);
    let [other, sidecar, looped, lonely, gone] = [0; 5].map(|_| node(&store));
    let (other, sidecar, looped, lonely) = (other.await, sidecar.await, looped.await, lonely.await);
    connect(&sidecar, &other);
    connect(&looped, &looped);
    connect(&lonely, &gone.await);
    for rig in [sidecar, looped, lonely] {
        assert_eq!(round_trips(&rig, get(name(0))).await, 1);
        assert_eq!(round_trips(&rig, get_range(&name(1), "70000-79999")).await, 1);
        assert_eq!(gets(&store), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn two_nodes_that_ask_each_other_do_not_wait_for_each_other() {
    let store = store(20 << 20);
    let (one, other) = (node(&store).await, node(&store).await);
    connect(&one, &other);
    connect(&other, &one);
    let (first, second) = tokio::join!(round_trips(&one, get(name(0))), round_trips(&other, get(name(0))));
    assert!(first.max(second) <= 3, "{first} {second}");
}

#[tokio::test(start_paused = true)]
async fn one_that_hangs_or_is_slow_is_left_alone_until_it_works_again() {
    for delay in [HOUR, 2 * SECOND] {
        let store = store(1000);
        let (cache, sidecar) = (node(&store).await, node(&store).await);
        let way = connect(&sidecar, &cache);
        *way.delay.lock() = delay;
        let mut slow_reads = 0;
        for number in 0..90 {
            slow_reads += usize::from(round_trips(&sidecar, get(name(number))).await > 1);
        }
        assert!((1..=6).contains(&slow_reads), "{slow_reads}");
        assert!(sidecar.proxy.shared_cache_report().unwrap().is_left_alone);

        *way.delay.lock() = MILLISECOND;
        sleep(MINUTE).await;
        way.requests.store(0, Relaxed);
        for number in 90..100 {
            assert_eq!(round_trips(&sidecar, get(name(number))).await, 1);
        }
        assert_eq!(way.requests.load(Relaxed), 10);
        assert!(!sidecar.proxy.shared_cache_report().unwrap().is_left_alone);
    }
}

#[tokio::test(start_paused = true)]
async fn one_in_front_of_another_store_is_left_alone() {
    let (ours, theirs) = (store(1000), store(1000));
    (0..100).for_each(|number| theirs.overwrite(&name(number)));
    let (cache, sidecar) = (node(&theirs).await, node(&ours).await);
    let way = connect(&sidecar, &cache);
    for number in 0..50 {
        round_trips(&sidecar, get(name(number))).await;
    }
    assert!((1..=14).contains(&way.requests.load(Relaxed)));
}

#[tokio::test(start_paused = true)]
async fn objects_that_have_changed_do_not_count_against_it_even_in_a_trial() {
    let store = store(1000);
    let (cache, sidecar) = (node(&store).await, node(&store).await);
    let way = connect(&sidecar, &cache);
    *way.delay.lock() = HOUR;
    round_trips(&sidecar, get(name(99))).await;
    *way.delay.lock() = MILLISECOND;
    sleep(MINUTE).await;
    join_all((0..20).map(|number| cache.send(get(name(number))))).await;
    (0..20).for_each(|number| store.overwrite(&name(number)));
    assert_eq!(sidecar.send(get(name(0))).await.version(), 1);
    let replies = join_all((1..20).map(|number| sidecar.send(get(name(number))))).await;
    assert!(replies.iter().all(|reply| reply.version() == 1));
    assert_eq!(sidecar.proxy.metrics.shared_cache_bytes.get(), 20 * 1000);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_the_store_refuses_makes_the_shared_cache_fetch_nothing() {
    let store = store(1000);
    let (cache, sidecar) = (node(&store).await, node(&store).await);
    let way = connect(&sidecar, &cache);
    store.faults.lock().denied.insert("intern".into());
    for (key, status, requests) in [("intern", 403, 0), ("team", 200, 1)] {
        let mut request = get(name(0));
        request.caller = Some(Arc::new(Caller {
            name: key.into(),
            paths: Vec::new(),
            identity: Some(Identity::Role { arn: key.into() }),
        }));
        assert_eq!(sidecar.send(request).await.status, status);
        assert_eq!(way.requests.load(Relaxed), requests);
    }
}

#[tokio::test(start_paused = true)]
async fn prefetches_and_warming_use_it_and_it_prefetches_nothing_itself() {
    let store = store(100_000);
    let with_an_age = || Rig::new(store.clone(), |config| config.freshness.max_age = HOUR);
    let (cache, sidecar) = (with_an_age().await, with_an_age().await);
    let way = connect(&sidecar, &cache);
    for request in [list("set/"), get(name(0)), get(name(1))] {
        assert_eq!(sidecar.send(request).await.status, 200);
    }
    sleep(MINUTE).await;
    let asked = way.requests.load(Relaxed);
    assert!(asked > 2);
    assert_eq!(gets(&store), asked);

    sidecar.proxy.warm(Name::parse(&name(99)).unwrap()).await.unwrap();
    assert_eq!(way.requests.load(Relaxed), asked + 1);
}

#[tokio::test(start_paused = true)]
async fn the_footers_of_listed_files_are_fetched_once() {
    let names = Vec::from_iter((0..20).map(|number| format!("lake/t/{number:02}.parquet")));
    let store = Arc::new(Store::new(names.clone(), 9 << 20).with_latency(ROUND_TRIP));
    let cache = node(&store).await;
    for expected in [names.len(), 0] {
        let sidecar = Rig::new(store.clone(), |_| {}).await;
        connect(&sidecar, &cache);
        sidecar.send(list("t/")).await;
        for name in &names {
            assert!(round_trips(&sidecar, get_range(name, "-8")).await <= 1);
        }
        sleep(MINUTE).await;
        assert_eq!(gets(&store), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_for_a_stripe_must_stay_within_it_and_is_never_passed_on() {
    let store = store(20 << 20);
    let (cache, behind) = (node(&store).await, node(&store).await);
    let way = connect(&cache, &behind);
    for (range, status) in [
        ("0-8388607", 206),
        ("8388607-8388608", 400),
        ("9000000-", 400),
        ("-10", 400),
    ] {
        let request = with_header(get_range(&name(0), range), stripe::STRIPE, "1");
        assert_eq!(cache.send(request).await.status, status, "{range}");
    }
    assert_eq!((gets(&store), way.requests.load(Relaxed)), (1, 0));
}
