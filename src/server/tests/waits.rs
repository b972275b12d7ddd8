//! What the ledger books for whole requests. The clock is paused, so every time is exact.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderValue;
use http::header::{AGE, LAST_MODIFIED};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::{Answer, Rig, config_with, read};
use crate::config::{Config, Store};
use crate::metrics::Metrics;
use crate::s3::sigv4::signer::head;
use crate::s3::{Body, Payload, Request, Response};
use crate::server::usage::{Cause, Usage};
use crate::upstream::{self, Failure, Upstream};

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Answers 100 ms after it has a whole request. Under `slow/` that takes 3 s, and under `drip/` a body takes 2 s more.
struct FarStore {
    memory: Arc<dyn Upstream>,
    modified: Mutex<&'static str>,
}

#[async_trait]
impl Upstream for FarStore {
    async fn send(&self, request: Request) -> Result<Response, Failure> {
        let key = request.name.key().to_owned();
        let answer = self.memory.send(request).await;
        sleep(millis(if key.starts_with("slow/") { 3000 } else { 100 })).await;
        let mut response = answer?;
        let headers = response.headers_mut();
        if key.is_empty() {
            // A cache further up would add this to a listing.
            headers.insert(AGE, 1.into());
        } else {
            headers.insert(LAST_MODIFIED, HeaderValue::from_static(*self.modified.lock()));
        }
        if !key.starts_with("drip/") {
            return Ok(response);
        }
        Ok(response.map(|body| {
            let late = async {
                sleep(millis(2000)).await;
                body.into_data_stream()
            };
            Body::from_stream(stream::once(late).flatten())
        }))
    }
}

struct Lake {
    rig: Rig,
    store: Arc<FarStore>,
}

impl Lake {
    async fn open(change: impl FnOnce(&mut Config)) -> Self {
        let mut config = config_with(None, &[]);
        config.upstreams[0].store = Store::Memory;
        config.upstreams[0].bucket = Some("lake".into());
        config.prefetch.enabled = false;
        change(&mut config);
        let metrics = Metrics::new().unwrap();
        let store = Arc::new(FarStore {
            memory: upstream::connect(&config.upstreams[0], &Arc::new(metrics))
                .await
                .unwrap(),
            modified: "Thu, 01 Jan 2015 00:00:00 GMT".into(),
        });
        let lake = Self {
            rig: Rig::with_upstream(&config, Some(store.clone())).await,
            store,
        };
        for directory in ["slow", "quick", "drip"] {
            lake.around(&format!("PUT /lake/{directory}/1.csv"), "data").await;
        }
        lake
    }

    /// Sends a request to the store, around the proxy.
    async fn around(&self, text: &str, body: &'static str) {
        let mut request = Request::parse(head(text), None).unwrap();
        request.payload = Payload::from(Bytes::from(body));
        assert!(self.store.memory.send(request).await.unwrap().status().is_success());
    }

    async fn get(&self, target: &str) -> Answer {
        self.rig.ask(head(&format!("GET /lake{target}")), "").await
    }

    fn usage(&self, directory: &str) -> Usage {
        self.rig.endpoint.recorder.ledger.by_directory()[directory].clone()
    }

    /// Milliseconds as the clients saw them, added up, and milliseconds by the clock.
    fn waited(&self, directory: &str, cause: Cause) -> (u64, u64) {
        let wait = self.usage(directory).wait(cause);
        (rounded(wait.seconds), rounded(wait.elapsed))
    }

    fn total_by_the_clock(&self) -> u64 {
        let directories = self.rig.endpoint.recorder.ledger.by_directory();
        rounded(Usage::sum(directories.values()).total_wait().elapsed)
    }
}

fn rounded(seconds: f64) -> u64 {
    (1000.0 * seconds).round() as u64
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_beside_short_ones_counts_in_full() {
    let lake = Lake::open(|_| ()).await;
    let short_ones = async {
        for _ in 0..4 {
            sleep(millis(500)).await;
            lake.get("/quick/none").await;
        }
    };
    tokio::join!(lake.get("/slow/1.csv"), short_ones);
    assert_eq!(lake.waited("lake/slow/", Cause::Miss), (3000, 2800));
    assert_eq!(lake.waited("lake/quick/", Cause::NotFound), (400, 200));

    sleep(millis(5000)).await;
    lake.get("/quick/1.csv").await;
    assert_eq!(
        lake.total_by_the_clock(),
        3100,
        "time in which nobody waits is left out"
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_that_the_store_holds_back_is_a_wait() {
    let lake = Lake::open(|_| ()).await;
    tokio::join!(lake.get("/slow/1.csv"), lake.get("/drip/1.csv"));
    assert_eq!(lake.waited("lake/drip/", Cause::Miss), (2100, 1050));
    assert_eq!(lake.usage("lake/drip/").object_bytes, 4);
    assert_eq!(lake.total_by_the_clock(), 3000);
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_for_memory_is_no_wait_for_the_store() {
    let lake = Lake::open(|_| ()).await;
    lake.around("PUT /lake/quick/2.csv", "data").await;
    let mut client = lake.rig.connect().await;
    super::ask(&mut client, head("GET /lake/quick/2.csv"), "").await;
    let all_memory = Vec::from_iter(std::iter::from_fn(|| lake.rig.proxy.lease(4 << 10)));
    let free_it = async {
        sleep(millis(400)).await;
        drop(all_memory);
    };
    let began = tokio::time::Instant::now();
    let (answer, ()) = tokio::join!(super::ask(&mut client, head("GET /lake/drip/1.csv"), ""), free_it);
    assert_eq!((answer.status, began.elapsed()), (200, millis(2500)));
    assert_eq!(lake.waited("lake/drip/", Cause::Miss), (2100, 2100));
}

#[tokio::test(start_paused = true)]
async fn a_client_that_uploads_slowly_takes_no_share_of_the_time() {
    let lake = Lake::open(|_| ()).await;
    let upload = async {
        let mut client = lake.rig.begin("PUT /lake/up/1.csv\ncontent-length: 4", "da").await;
        sleep(millis(5000)).await;
        client.write_all(b"ta").await.unwrap();
        assert_eq!(read(&mut client).await.status, 200);
    };
    tokio::join!(lake.get("/slow/1.csv"), upload);
    assert_eq!(lake.waited("lake/slow/", Cause::Miss), (3000, 3000));
    assert_eq!(lake.waited("lake/up/", Cause::Write), (100, 100));
    assert!(lake.usage("lake/up/").has_writes);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_hangs_up_has_waited_until_then() {
    let lake = Lake::open(|_| ()).await;
    let client = lake.rig.begin("GET /lake/slow/1.csv", "").await;
    sleep(millis(1000)).await;
    drop(client);
    sleep(millis(5000)).await;
    lake.get("/quick/1.csv").await;
    assert_eq!(lake.waited("/", Cause::Miss), (1000, 1000));
    assert_eq!(lake.waited("lake/quick/", Cause::Miss), (100, 100));
}

#[tokio::test(start_paused = true)]
async fn hits_and_cached_listings_are_no_waits_but_a_listing_with_an_age_is() {
    let lake = Lake::open(|config| {
        config.freshness.max_age = millis(60_000);
        config.freshness.list_max_age = millis(60_000);
    })
    .await;
    sleep(millis(10_000)).await;
    for target in ["?list-type=2&prefix=quick/", "/quick/1.csv", "/quick/none"] {
        for _ in 0..3 {
            lake.get(target).await;
        }
    }
    let usage = lake.usage("lake/quick/");
    assert_eq!((usage.requests, usage.total_wait().requests), (9, 3));
    for cause in [Cause::Listing, Cause::Miss, Cause::NotFound] {
        assert_eq!(lake.waited("lake/quick/", cause), (100, 100), "{cause:?}");
    }
    assert!(!usage.has_changed);
}

#[tokio::test(start_paused = true)]
async fn a_bypass_keeps_its_reason_and_what_the_store_said() {
    let lake = Lake::open(|_| ()).await;
    lake.around("PUT /lake/kept/1.csv\ncache-control: x-no-store-hint", "data")
        .await;
    lake.around("PUT /lake/unkept/1.csv\ncache-control: No-Store", "data")
        .await;
    for (target, reason) in [
        ("/kept/1.csv?response-expires=0", "query"),
        ("/unkept/1.csv", "uncacheable"),
    ] {
        for _ in 0..2 {
            let head = lake.get(target).await.head.to_lowercase();
            assert!(head.contains(&format!("x-cache-reason: {reason}\r\n")), "{head}");
        }
    }
    assert!(!lake.usage("lake/kept/").has_no_store);
    let usage = lake.usage("lake/unkept/");
    assert!(usage.has_no_store && usage.data.has_objects());
    assert_eq!(usage.repeated_bypasses.requests, 1);
}

#[tokio::test(start_paused = true)]
async fn a_rewrite_that_keeps_the_etag_is_a_change() {
    let lake = Lake::open(|_| ()).await;
    for _ in 0..2 {
        lake.get("/quick/1.csv").await;
    }
    assert!(!lake.usage("lake/quick/").has_changed);
    *lake.store.modified.lock() = "Fri, 02 Jan 2015 00:00:00 GMT";
    lake.get("/quick/1.csv").await;
    assert!(lake.usage("lake/quick/").has_changed);
}

#[tokio::test(start_paused = true)]
async fn changes_that_the_cache_holds_no_head_for_are_noticed_too() {
    let lake = Lake::open(|_| ()).await;
    lake.around("PUT /lake/relayed/1.csv\ncache-control: no-store", "old")
        .await;
    let targets = ["?list-type=2&prefix=quick/", "/relayed/1.csv", "/new/1.csv"];
    let changed = async || {
        for target in targets {
            lake.get(target).await;
        }
        let [listed, relayed, missing] = ["lake/quick/", "lake/relayed/", "lake/new/"].map(|each| lake.usage(each));
        [listed.has_new_names, relayed.has_changed, missing.has_new_names]
    };
    assert_eq!([changed().await, changed().await], [[false; 3]; 2]);
    lake.around("DELETE /lake/quick/1.csv", "").await;
    lake.around("PUT /lake/quick/2.csv", "data").await;
    lake.around("PUT /lake/relayed/1.csv\ncache-control: no-store", "new")
        .await;
    lake.around("PUT /lake/new/1.csv", "data").await;
    assert_eq!(changed().await, [true; 3]);
}
