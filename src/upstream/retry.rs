//! Sends a read again after a fault that may pass. Writes go through untouched.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use prometheus::IntCounter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until, timeout};

use super::outline::Outline;
use super::{Failure, Health, Upstream, resume};
use crate::s3::{Body, Error, Operation, Request, Response, is_outage};

/// For a read's head, all tries together. Clients are promised an answer within 15 s.
pub(super) const DEADLINE: Duration = Duration::from_secs(14);
/// After this long a silent try gets company. It is not given up: the store may only be slow.
pub(super) const SILENCE: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// Every read has these.
const FREE_TRIES: u32 = 3;
/// The rest come out of a budget that only good answers refill, so that an outage is not made worse.
const MOST_TRIES: u32 = 5;
const ANSWERS_PER_TRY: u32 = 10;
const MOST_SAVED: u32 = 20 * ANSWERS_PER_TRY;
/// A listing has no version to resume, so it is read whole before it counts as answered, while there is room.
const DOCUMENTS_HELD: usize = 16;
const LARGEST_DOCUMENT: usize = 1 << 20;

#[derive(Clone)]
pub struct Retrying(Arc<Shared>);

struct Shared {
    store: Arc<dyn Upstream>,
    credit: AtomicU32,
    documents: Arc<Semaphore>,
    retries: IntCounter,
}

/// Whether the same request may well be answered next time.
pub(super) fn is_passing(answer: &Result<Response, Failure>) -> bool {
    let status = answer
        .as_ref()
        .map_or_else(|failure| failure.error.status, Response::status);
    let is_lasting = matches!(status, StatusCode::NOT_IMPLEMENTED | StatusCode::LOOP_DETECTED);
    is_outage(status) && !is_lasting
}

/// The pause after so many failed tries: it doubles, and its upper half is random.
pub fn backoff(tries: u32) -> Duration {
    (FIRST_BACKOFF * (1 << tries.min(6))).mul_f64((1.0 + fastrand::f64()) / 4.0)
}

impl Retrying {
    pub fn new(store: Arc<dyn Upstream>, retries: IntCounter) -> Self {
        let documents = Arc::new(Semaphore::new(DOCUMENTS_HELD));
        Self(Arc::new(Shared {
            store,
            credit: MOST_SAVED.into(),
            documents,
            retries,
        }))
    }

    /// Asks for the rest of a broken body.
    pub(super) async fn read_again(&self, request: &Outline) -> Result<Response, Failure> {
        self.0.retries.inc();
        self.read(request).await
    }

    async fn read(&self, request: &Outline) -> Result<Response, Failure> {
        let deadline = Instant::now() + DEADLINE;
        let mut running = FuturesUnordered::from_iter([self.try_once(request)]);
        let (mut tries, mut next_try) = (1, Some(Instant::now() + SILENCE));
        let mut last_fault = None;
        while next_try.is_some() || !running.is_empty() {
            tokio::select! {
                biased;
                Some(answer) = running.next() => {
                    if !is_passing(&answer) {
                        let _ = self.0.credit.fetch_update(Relaxed, Relaxed, |n| (n < MOST_SAVED).then_some(n + 1));
                        return answer;
                    }
                    last_fault = Some(answer);
                    next_try = self.may_follow(tries).then(|| Instant::now() + backoff(tries));
                }
                () = sleep_until(deadline) => break,
                () = sleep_until(next_try.unwrap_or(deadline)) => {
                    self.0.retries.inc();
                    running.push(self.try_once(request));
                    tries += 1;
                    next_try = (tries < FREE_TRIES).then(|| Instant::now() + SILENCE);
                }
            }
        }
        last_fault.unwrap_or_else(|| Err(timed_out()))
    }

    fn may_follow(&self, tries: u32) -> bool {
        let pay = || {
            self.0
                .credit
                .fetch_update(Relaxed, Relaxed, |n| n.checked_sub(ANSWERS_PER_TRY))
                .is_ok()
        };
        tries < FREE_TRIES || (tries < MOST_TRIES && pay())
    }

    async fn try_once(&self, request: &Outline) -> Result<Response, Failure> {
        let response = self.0.store.send(request.to_request()).await?;
        let is_document = request.method == Method::GET && request.operation != Operation::GetObject;
        if is_document
            && matches!(response.body(), Body::Streaming(_))
            && let Ok(room) = self.0.documents.clone().try_acquire_owned()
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
    fn health(&self) -> Option<&Health> {
        self.0.store.health()
    }

    fn principal(&self) -> Option<String> {
        self.0.store.principal()
    }

    async fn send(&self, request: Request) -> Result<Response, Failure> {
        if !request.is_read() {
            return self.0.store.send(request).await;
        }
        if request.is_prefetch {
            let answer = timeout(DEADLINE, self.0.store.send(request)).await;
            return answer.unwrap_or_else(|_| Err(timed_out()));
        }
        let is_fill = request.is_fill;
        let request = Outline::split(request).0;
        let response = self.read(&request).await?;
        Ok(if is_fill {
            response
        } else {
            resume::when_broken(response, request, self)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::s3::Operation::{GetObject, ListObjectsV2, PutObject};
    use crate::upstream::scripted::{Scripted, broken, status, streamed};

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
        let mut prefetch = crate::upstream::scripted::request(GetObject);
        prefetch.is_prefetch = true;
        assert_eq!(store.upstream.send(prefetch).await.unwrap().status(), 500);
        assert_eq!(store.requests(), 1);
    }

    #[test]
    fn pauses_double_and_vary() {
        let pauses = |tries| {
            (0..100)
                .map(|_| backoff(tries))
                .collect::<std::collections::BTreeSet<_>>()
        };
        assert!(pauses(1).len() > 1 && pauses(1).last() <= pauses(2).first());
    }
}
