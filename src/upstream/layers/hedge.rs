//! Sends a straggling read a second time, and takes whichever answer comes first.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::time::{Instant, timeout};

use crate::s3::{Operation, Request, Response};
use crate::upstream::backoff::is_transient;
use crate::upstream::request_head::RequestHead;
use crate::upstream::{Failure, Health, Upstream};

/// How many answers must have shown what is usual.
const WARM_UP: usize = 100;
const WINDOW: usize = 1000;
/// Sorting the window for each answer would cost more than the answer.
const RESORT_EVERY: usize = 20;
/// Before a fast store, twice the 99th percentile is within the scheduler's noise.
const LEAST_MARGIN: Duration = Duration::from_millis(100);
/// Twenty reads pay for one hedge: 5%.
const READS_PER_HEDGE: u32 = 20;
const MOST_SAVED: u32 = 10 * READS_PER_HEDGE;

pub struct Hedged {
    store: Arc<dyn Upstream>,
    objects: Mutex<History>,
    /// Listings take several times as long, and would hide the objects' stragglers.
    others: Mutex<History>,
    hedges: IntCounter,
}

#[derive(Default)]
struct History {
    waits: VecDeque<Duration>,
    unsorted: usize,
    patience: Option<Duration>,
    credit: u32,
}

impl History {
    fn record(&mut self, wait: Duration) {
        if self.waits.len() == WINDOW {
            self.waits.pop_front();
        }
        self.waits.push_back(wait);
        self.credit = MOST_SAVED.min(self.credit + 1);
        self.unsorted += 1;
        if self.waits.len() >= WARM_UP && self.unsorted >= RESORT_EVERY {
            let mut waits = Vec::from(self.waits.clone());
            let rank = (waits.len() * 99).div_ceil(100) - 1;
            let usual = *waits.select_nth_unstable(rank).1;
            self.patience = Some(usual + usual.max(LEAST_MARGIN));
            self.unsorted = 0;
        }
    }

    fn pay_for_hedge(&mut self) -> bool {
        self.credit
            .checked_sub(READS_PER_HEDGE)
            .map(|left| self.credit = left)
            .is_some()
    }
}

impl Hedged {
    pub fn new(store: Arc<dyn Upstream>, hedges: IntCounter) -> Self {
        Self {
            store,
            objects: Mutex::default(),
            others: Mutex::default(),
            hedges,
        }
    }

    /// Each try is timed from its own start, so that a rescued straggler does not raise the bar for the next.
    async fn timed(&self, request: Request, history: &Mutex<History>) -> Result<Response, Failure> {
        let start = Instant::now();
        let answer = self.store.send(request).await;
        if !is_transient(&answer) {
            history.lock().record(start.elapsed());
        }
        answer
    }
}

#[async_trait]
impl Upstream for Hedged {
    fn health(&self) -> Option<&Health> {
        self.store.health()
    }

    fn principal(&self) -> Option<String> {
        self.store.principal()
    }

    async fn send(&self, request: Request) -> Result<Response, Failure> {
        if !request.is_read() || request.is_prefetch {
            return self.store.send(request).await;
        }
        let is_object = matches!(request.operation, Operation::GetObject | Operation::HeadObject);
        let history = if is_object { &self.objects } else { &self.others };
        let Some(patience) = history.lock().patience else {
            return self.timed(request, history).await;
        };
        let (request, _) = RequestHead::split(request);
        let mut first = pin!(self.timed(request.to_request(), history));
        if let Ok(answer) = timeout(patience, &mut first).await {
            return answer;
        }
        if self.is_throttled() || !history.lock().pay_for_hedge() {
            return first.await;
        }
        self.hedges.inc();
        let second = pin!(self.timed(request.to_request(), history));
        let (Either::Left((answer, other)) | Either::Right((answer, other))) = select(first, second).await;
        if is_transient(&answer) { other.await } else { answer }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::s3::Operation::{GetObject, ListObjectsV2, PutObject};
    use crate::upstream::layers::scripted::{Scripted, status};

    async fn milliseconds(store: &Scripted, operation: Operation, times: usize) -> u128 {
        let start = Instant::now();
        for _ in 0..times {
            assert_eq!(store.status(operation).await, 200);
        }
        start.elapsed().as_millis()
    }

    fn straggling_at(slow: usize) -> Scripted {
        Scripted::new(move |turn, _| (if turn == slow { 3000 } else { 20 }, status(200)))
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_read_is_hedged_and_only_after_a_hundred_answers() {
        for (answers, operation, wait) in [(99, GetObject, 3000), (100, GetObject, 140), (100, PutObject, 3000)] {
            let store = straggling_at(answers);
            milliseconds(&store, GetObject, answers).await;
            assert_eq!(milliseconds(&store, operation, 1).await, wait);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn slow_listings_do_not_hide_a_straggling_object() {
        let store = Scripted::new(|turn, request| {
            (
                if turn == 200 || request.operation == ListObjectsV2 {
                    3000
                } else {
                    20
                },
                status(200),
            )
        });
        milliseconds(&store, GetObject, 100).await;
        milliseconds(&store, ListObjectsV2, 100).await;
        assert_eq!(
            (milliseconds(&store, GetObject, 1).await, store.sent_again("hedge")),
            (140, 1)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_slows_down_gets_at_most_five_percent_more() {
        let store = Scripted::new(|turn, _| (if turn < 100 { 20 } else { 1000 }, status(200)));
        milliseconds(&store, GetObject, 100).await;
        futures_util::future::join_all((0..100).map(|_| store.status(GetObject))).await;
        assert_eq!(store.requests(), 205);
        milliseconds(&store, GetObject, 50).await;
        assert_eq!(store.requests(), 255, "slow has become usual");
    }

    #[tokio::test(start_paused = true)]
    async fn a_hedge_that_fails_does_not_fail_the_read() {
        let store = Scripted::new(|turn, _| {
            (
                if turn == 100 { 500 } else { 20 },
                status(if turn > 100 { 503 } else { 200 }),
            )
        });
        milliseconds(&store, GetObject, 100).await;
        assert_eq!(milliseconds(&store, GetObject, 1).await, 500);
    }
}
