//! Sends one request to the shared cache, and judges its answer.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use http::header::IF_MATCH;
use http::{HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::breaker::{Breaker, FIRST_PAUSE, Turn};
use super::receipt::{Link, Outcomes, Receipt};
use super::stripes::{StripeHold, Stripes, stripe_id};
use crate::cache::base::span;
use crate::cache::blocks::pending::FillError;
use crate::cache::fetch::origin::{Bytestream, verify};
use crate::cache::fetch::tuning::{
    LARGEST_LATE, LATE_AFTER, LATE_FACTOR, LONGEST_SHARED_PAUSE, MAX_ERROR_BODY, MOST_SHARED_BUCKETS, SHARED_TIMEOUT,
};
use crate::metrics::Metrics;
use crate::s3::{Error, Head, Name, Operation, Request, Response, Version, is_outage, stripe};
use crate::upstream::Upstream;

pub struct SharedCache {
    upstream: Arc<dyn Upstream>,
    pub link: Link,
    /// A shared cache may serve one bucket well, and lack the right to another.
    buckets: moka::sync::Cache<String, Arc<Bucket>>,
    stripes: Stripes,
    /// About the longest that the store has lately taken to answer.
    store_latency: Mutex<Option<Duration>>,
    outcomes: Arc<Outcomes>,
}

#[derive(Default)]
struct Bucket {
    breaker: Arc<Mutex<Breaker>>,
    /// The last lookup met a refusal or a KMS key, of which a HEAD tells too little.
    prefers_a_get: AtomicBool,
}

pub struct SharedCacheReport {
    /// It is paused for some bucket, or has been given up for all and not tried since.
    pub is_left_alone: bool,
    pub last_error: Option<(String, SystemTime)>,
}

/// An answer that has not been compared with the store's version yet.
struct Reply {
    response: Response,
    receipt: Receipt,
}

/// A GET that travels beside the lookup, before the version is known. The store takes the shared cache's place at once
/// if that fails or the stripe is this proxy's own, so the read still costs one round trip.
pub struct EarlyGet(AbortOnDropHandle<Option<EarlyReply>>);

/// A body of the right version, with a receipt if it is the shared cache that sends it.
type Supplied = (Bytestream, Option<Receipt>);

enum EarlyReply {
    Shared(Reply),
    Store(Response),
}

impl SharedCache {
    pub fn new(upstream: Arc<dyn Upstream>, link: Link, metrics: &Metrics) -> Arc<Self> {
        Arc::new(Self {
            upstream,
            link,
            buckets: moka::sync::Cache::new(MOST_SHARED_BUCKETS),
            stripes: Stripes::default(),
            store_latency: Mutex::default(),
            outcomes: Outcomes::new(link, metrics),
        })
    }

    pub fn report(&self) -> SharedCacheReport {
        let any = |holds: fn(&Breaker) -> bool| self.buckets.iter().any(|(_, bucket)| holds(&bucket.breaker.lock()));
        SharedCacheReport {
            is_left_alone: any(Breaker::is_paused) || any(Breaker::is_open) && !any(|it| !it.is_open()),
            last_error: self.outcomes.last_error(),
        }
    }

    /// Another run has this user's disk tier, so a purge has to reach that. Other shared caches are not this proxy's.
    pub async fn purge(&self, prefix: &str) -> Result<(), Error> {
        if self.link != Link::Local {
            return Ok(());
        }
        let mut request = Request::new(Operation::ListBuckets, Method::GET, Name::service());
        request.query.set(stripe::PURGE, prefix);
        self.send(request).await.map(drop)
    }

    pub(in crate::cache) fn answer_for(&self, name: &Name, offset: u64) -> StripeHold {
        let hold = self.stripes.hold(stripe_id(name, offset));
        hold.answer_here();
        hold
    }

    pub(in crate::cache) fn may_carry(&self, head: &Head) -> bool {
        !head.is_under_kms || self.link != Link::Plain
    }

    /// False, and counted as a skipped request, while the cache is left alone for this bucket.
    pub(in crate::cache) fn is_worth_asking(&self, name: &Name) -> bool {
        let is_paused = self.bucket(name).breaker.lock().is_paused();
        if is_paused {
            self.outcomes.count("skipped");
        }
        !is_paused
    }

    /// Whether a lookup in this bucket is likely to need a GET after its HEAD, and so should begin with that.
    pub(in crate::cache) fn prefers_a_get(&self, name: &Name) -> bool {
        self.bucket(name).prefers_a_get.load(Relaxed)
    }

    /// Takes in the store's answer to a lookup that was sent at `sent`, with its bytes left to the shared cache. `head`
    /// is `None` for a refusal.
    pub(in crate::cache) fn note_lookup(&self, name: &Name, sent: Instant, head: Option<&Head>) {
        let mut latency = self.store_latency.lock();
        *latency = Some(sent.elapsed().max(latency.unwrap_or_default() * 7 / 8));
        drop(latency);
        let bucket = self.bucket(name);
        let prefers_a_get = head.is_none_or(|head| head.is_under_kms);
        bucket.prefers_a_get.store(prefers_a_get, Relaxed);
        if head.is_some_and(|head| !self.may_carry(head)) {
            let receipt = Receipt::new(&self.outcomes, &bucket.breaker, Turn::Ordinary);
            receipt.fail("declined", "objects under a KMS key are shared only over TLS");
        }
    }

    /// `request` makes a GET from `offset`, within one stripe.
    pub(in crate::cache) fn get_early(
        self: &Arc<Self>,
        store: Arc<dyn Upstream>,
        request: impl Fn() -> Request + Send + Sync + 'static,
        offset: u64,
    ) -> EarlyGet {
        let cache = self.clone();
        EarlyGet(AbortOnDropHandle::new(tokio::spawn(async move {
            match cache.get(&request, offset).await {
                Some(reply) => Some(EarlyReply::Shared(reply)),
                None => store.send(request()).await.ok().map(EarlyReply::Store),
            }
        })))
    }

    /// The bytes of exactly the version of `head`. `None` if the store has to be asked.
    pub(in crate::cache) async fn fetch(
        &self,
        request: impl Fn() -> Request,
        head: &Head,
        offset: u64,
    ) -> Option<Supplied> {
        let pinned = || {
            let mut request = request();
            request.headers.extend(head.etag().map(|etag| (IF_MATCH, etag)));
            request
        };
        self.get(pinned, offset).await?.accept(head, offset).await
    }

    /// Asks twice if the first node fails at once, since the load balancer may then choose another.
    async fn get(&self, request: impl Fn() -> Request, offset: u64) -> Option<Reply> {
        for _ in 0..2 {
            let request = request();
            let id = stripe_id(&request.name, offset);
            let request = self.for_shared_cache(request, id);
            let bucket = self.bucket(&request.name);
            let Some(turn) = bucket.breaker.lock().take_turn(self.longest_pause()) else {
                self.outcomes.count("skipped");
                return None;
            };
            let mut receipt = Receipt::new(&self.outcomes, &bucket.breaker, turn);
            let stripe = self.stripes.hold(id);
            let answer = tokio::select! {
                biased;
                () = stripe.is_answered_here() => Ok(Err(stripe::own())),
                answer = timeout(self.patience(turn), self.send(request)) => answer,
            };
            match answer {
                Ok(Ok(response)) => {
                    receipt.is_late = receipt.sent.elapsed() > self.late_after();
                    return Some(Reply { response, receipt });
                }
                Ok(Err(error)) if stripe::is_own(&error) => {
                    self.outcomes.count("own");
                    return None;
                }
                Ok(Err(error)) if error.status == StatusCode::CONFLICT => {
                    receipt.fail("declined", &error.message);
                    return None;
                }
                Ok(Err(error)) => receipt.fail("failed", &error.to_string()),
                Err(_) => {
                    receipt.time_out(receipt.sent);
                    return None;
                }
            }
        }
        None
    }

    /// A refusal such as a 403 or a 404 is no error yet. It is the shared cache's fault only if the store disagrees.
    async fn send(&self, request: Request) -> Result<Response, Error> {
        let response = self.upstream.send(request).await.map_err(|failure| failure.error)?;
        let status = response.status();
        if status != StatusCode::CONFLICT && !is_outage(status) {
            return Ok(response);
        }
        let document = response.into_body().read_all(MAX_ERROR_BODY).await?;
        Err(Error::from_reply(status, &document))
    }

    fn for_shared_cache(&self, mut request: Request, id: u64) -> Request {
        request.headers.insert(stripe::STRIPE, id.into());
        if self.link == Link::Tls {
            request.headers.insert(stripe::OVER_TLS, HeaderValue::from_static("1"));
        }
        if self.link != Link::Local {
            // The request is signed with the shared cache's key. A client's own credentials are for the store alone.
            request.caller = None;
        }
        request
    }

    fn late_after(&self) -> Duration {
        match *self.store_latency.lock() {
            Some(latency) if self.link != Link::Local => LATE_FACTOR * latency + LATE_AFTER,
            _ => Duration::MAX,
        }
    }

    fn patience(&self, turn: Turn) -> Duration {
        match turn {
            _ if self.link == Link::Local => Duration::MAX,
            Turn::Ordinary => SHARED_TIMEOUT,
            // A late answer would fail the trial anyway.
            Turn::Trial(_) => SHARED_TIMEOUT.min(self.late_after()),
        }
    }

    fn longest_pause(&self) -> Duration {
        // A trial of another run costs next to nothing.
        if self.link == Link::Local {
            FIRST_PAUSE
        } else {
            LONGEST_SHARED_PAUSE
        }
    }

    fn bucket(&self, name: &Name) -> Arc<Bucket> {
        self.buckets.get_with_by_ref(name.bucket(), Arc::default)
    }
}

impl EarlyGet {
    /// The body, if it is of the version of `head`. Otherwise, whether asking the shared cache with `If-Match` may
    /// help: it may have answered with an older version, and that header makes it ask the store.
    pub(in crate::cache) async fn accept(self, head: &Head, offset: u64) -> Result<Supplied, bool> {
        match self.0.await.ok().flatten().ok_or(false)? {
            EarlyReply::Store(response) => verify(response, &head.version, offset, 0)
                .await
                .map(|stream| (stream, None))
                .map_err(|_| false),
            EarlyReply::Shared(reply) => {
                let named = Version::of_reply(reply.response.status(), reply.response.headers());
                // The request named no version, so another one is no fault of the shared cache's.
                if named.is_some_and(|(version, _)| version != head.version) {
                    reply.receipt.outcomes.count("outdated");
                    return Err(true);
                }
                reply.accept(head, offset).await.ok_or(false)
            }
        }
    }
}

impl Reply {
    async fn accept(self, head: &Head, offset: u64) -> Option<Supplied> {
        let Self { response, mut receipt } = self;
        let Ok(verified) = timeout(SHARED_TIMEOUT, verify(response, &head.version, offset, 0)).await else {
            receipt.time_out(receipt.sent);
            return None;
        };
        match verified {
            Ok(stream) => {
                receipt.is_late &= span::length(&stream.span) <= LARGEST_LATE;
                if receipt.is_late {
                    receipt.fail("slow", "it answered much later than the store does");
                } else {
                    receipt.outcomes.count("used");
                }
                return Some((stream, Some(receipt)));
            }
            Err(FillError::Failed(error)) => receipt.fail("failed", &error.to_string()),
            Err(_) => receipt.fail("differs", "it does not have the version that the store named"),
        }
        None
    }
}
