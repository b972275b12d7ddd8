//! Sends a read again, and takes the first good answer. Writes go through untouched.
//!
//! A retry follows a fault that may pass, or a long silence. A hedge follows a wait that is far longer than usual.
//! No try is given up for a later one, since the store may only be slow.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use http::Method;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until, timeout};

use super::hedge::Latencies;
use crate::s3::{Body, Error, Operation, Request, Response};
use crate::upstream::backoff::{DEADLINE, SILENCE, backoff, is_transient};
use crate::upstream::request_head::RequestHead;
use crate::upstream::{Failure, Upstream};

/// Every read may be tried this many times.
const FREE_TRIES: u32 = 3;
/// Tries beyond the free ones come out of a budget that only good answers refill, so that an outage is not made worse.
const MOST_TRIES: u32 = 5;
const ANSWERS_PER_TRY: u32 = 10;
const MOST_SAVED: u32 = 20 * ANSWERS_PER_TRY;
/// A listing that breaks cannot be resumed, so it is read whole before it counts as answered. This many are held at a
/// time, and any more are passed on as they stream.
const DOCUMENTS_HELD: usize = 16;
const LARGEST_DOCUMENT: usize = 1 << 20;

pub struct Retrying {
    store: Arc<dyn Upstream>,
    credit: AtomicU32,
    documents: Arc<Semaphore>,
    retries: IntCounter,
    hedges: IntCounter,
    objects: Mutex<Latencies>,
    /// Listings have latencies of their own. They take several times as long, and would make slow reads of objects look
    /// usual.
    others: Mutex<Latencies>,
}

impl Retrying {
    pub fn new(store: Arc<dyn Upstream>, retries: IntCounter, hedges: IntCounter) -> Self {
        Self {
            store,
            credit: MOST_SAVED.into(),
            documents: Arc::new(Semaphore::new(DOCUMENTS_HELD)),
            retries,
            hedges,
            objects: Mutex::default(),
            others: Mutex::default(),
        }
    }

    async fn read(&self, request: &RequestHead) -> Result<Response, Failure> {
        let deadline = Instant::now() + DEADLINE;
        let mut running = FuturesUnordered::from_iter([self.try_once(request)]);
        let mut tries = 1;
        let mut next_try = Some(Instant::now() + SILENCE);
        let mut next_hedge = self.time_to_hedge(request);
        let mut last_fault = None;
        while next_try.is_some() || !running.is_empty() {
            tokio::select! {
                biased;
                Some(answer) = running.next() => {
                    if !is_transient(&answer) {
                        let _ = self.credit.fetch_update(Relaxed, Relaxed, |n| (n < MOST_SAVED).then_some(n + 1));
                        return answer;
                    }
                    last_fault = Some(answer);
                    next_try = self.pause_after(tries).map(|pause| Instant::now() + pause);
                    next_hedge = None;
                }
                () = sleep_until(deadline) => break,
                () = sleep_until(next_try.unwrap_or(deadline)) => {
                    self.retries.inc();
                    running.push(self.try_once(request));
                    tries += 1;
                    next_try = (tries < FREE_TRIES).then(|| Instant::now() + SILENCE);
                    next_hedge = self.time_to_hedge(request);
                }
                () = sleep_until(next_hedge.unwrap_or(deadline)) => {
                    if !self.is_throttled() && self.latencies(request).lock().pay_for_hedge() {
                        self.hedges.inc();
                        running.push(self.try_once(request));
                    }
                    next_hedge = None;
                }
            }
        }
        last_fault.unwrap_or_else(|| Err(timed_out()))
    }

    fn latencies(&self, request: &RequestHead) -> &Mutex<Latencies> {
        match request.operation {
            Operation::GetObject | Operation::HeadObject => &self.objects,
            _ => &self.others,
        }
    }

    /// For a try that is sent now.
    fn time_to_hedge(&self, request: &RequestHead) -> Option<Instant> {
        Some(Instant::now() + self.latencies(request).lock().patience()?)
    }

    /// `None` if no other try follows.
    fn pause_after(&self, tries: u32) -> Option<Duration> {
        // The client's own SDK repeats a SlowDown too, so it gets only the promised tries, and further apart.
        if self.is_throttled() {
            return if tries < FREE_TRIES {
                Some(backoff(tries + 2))
            } else {
                None
            };
        }
        let pay = || {
            self.credit
                .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(ANSWERS_PER_TRY))
        };
        let may_try = tries < FREE_TRIES || tries < MOST_TRIES && pay().is_ok();
        if may_try { Some(backoff(tries)) } else { None }
    }

    async fn try_once(&self, request: &RequestHead) -> Result<Response, Failure> {
        // Each try is timed from its own start, so that a rescued straggler does not raise the bar for the next.
        let start = Instant::now();
        let answer = self.store.send(request.to_request()).await;
        if !is_transient(&answer) {
            self.latencies(request).lock().record(start.elapsed());
        }
        let response = answer?;
        let is_document = request.method == Method::GET && request.operation != Operation::GetObject;
        if is_document
            && matches!(response.body(), Body::Streaming(_))
            && let Ok(room) = self.documents.clone().try_acquire_owned()
        {
            let (head, body) = response.into_parts();
            return Ok(Response::from_parts(
                head,
                read_ahead(body, room).await.map_err(Failure::unknown_outcome)?,
            ));
        }
        Ok(response)
    }
}

fn timed_out() -> Failure {
    let message = format!("The upstream did not answer within {} s.", DEADLINE.as_secs());
    Failure::unknown_outcome(Error::unavailable(message))
}

/// The same body, of which all, or the first `LARGEST_DOCUMENT` bytes, has arrived.
async fn read_ahead(mut body: Body, room: OwnedSemaphorePermit) -> Result<Body, Error> {
    let mut start = Vec::new();
    while start.len() < LARGEST_DOCUMENT {
        let Some(piece) = body.next_piece().await? else {
            body = Body::Empty;
            break;
        };
        start.extend_from_slice(&piece);
    }
    let start = stream::iter([Ok(http_body::Frame::data(Bytes::from(start)))]);
    let whole = StreamBody::new(start.chain(BodyStream::new(body)));
    Ok(Body::new(whole.inspect_frame(move |_| _ = &room)))
}

#[async_trait]
impl Upstream for Retrying {
    fn below(&self) -> Option<&dyn Upstream> {
        Some(&*self.store)
    }

    async fn send(&self, request: Request) -> Result<Response, Failure> {
        if !request.is_read() {
            return self.store.send(request).await;
        }
        if request.is_prefetch {
            let answer = timeout(DEADLINE, self.store.send(request)).await;
            return answer.unwrap_or_else(|_| Err(timed_out()));
        }
        self.read(&RequestHead::split(request).0).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::s3::Operation::{GetObject, ListObjectsV2, PutObject};
    use crate::upstream::layers::scripted::{Scripted, broken, status, streamed};

    #[tokio::test(start_paused = true)]
    async fn only_passing_faults_of_reads_are_retried() {
        for (operation, first, requests) in [
            (GetObject, 500, 2),
            (GetObject, 503, 2),
            (GetObject, 429, 2),
            (GetObject, 501, 1),
            (GetObject, 404, 1),
            (PutObject, 503, 1),
        ] {
            let store = Scripted::new(move |turn, _| (1, status(if turn == 0 { first } else { 200 })));
            assert_eq!(store.status(operation).await, if requests == 2 { 200 } else { first });
            assert_eq!(
                (store.requests(), store.sent_again("retry")),
                (requests, requests as u64 - 1)
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_spends_the_budget_and_leaves_two_retries() {
        let store = Scripted::new(|turn, _| (1, if turn == 322 { status(200) } else { broken() }));
        for _ in 0..100 {
            assert_eq!(store.status(GetObject).await, 503);
        }
        assert_eq!(store.requests(), 100 * 3 + 20);
        assert_eq!(store.status(GetObject).await, 200);
    }

    #[tokio::test(start_paused = true)]
    async fn slow_down_gets_two_retries_and_longer_pauses() {
        let store = Scripted::new(|_, _| (0, status(503)));
        let start = Instant::now();
        assert_eq!((store.status(GetObject).await, store.requests()), (503, 3));
        assert!(start.elapsed() >= Duration::from_millis(300));
    }

    #[tokio::test(start_paused = true)]
    async fn silence_gets_503_in_time() {
        let (store, start) = (Scripted::new(|_, _| (3_600_000, status(200))), Instant::now());
        assert_eq!((store.status(GetObject).await, store.requests()), (503, 3));
        assert!(start.elapsed() < Duration::from_secs(15));
        assert_eq!(store.status(PutObject).await, 200, "a write may take its time");
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_try_is_not_given_up_for_a_new_one() {
        assert_eq!(Scripted::new(|_, _| (12_000, status(200))).status(GetObject).await, 200);
    }

    #[tokio::test(start_paused = true)]
    async fn a_listing_that_breaks_off_is_asked_for_again() {
        let store = Scripted::new(|turn, _| (1, Ok(Response::new(streamed(b"<List/>", turn < 2)))));
        let listing = store.ask(ListObjectsV2).await.unwrap().into_body().read_all(100).await;
        assert_eq!((listing.unwrap(), store.requests()), ("<List/>".into(), 3));
    }

    #[tokio::test(start_paused = true)]
    async fn a_prefetch_is_sent_once() {
        let store = Scripted::new(|_, _| (1, status(500)));
        let mut prefetch = crate::upstream::layers::scripted::request(GetObject);
        prefetch.is_prefetch = true;
        assert_eq!(store.upstream.send(prefetch).await.unwrap().status(), 500);
        assert_eq!(store.requests(), 1);
    }
}
