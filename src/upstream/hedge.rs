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

use super::retry::is_passing;
use super::{Failure, Upstream};
use crate::s3::{Operation, Request, Response};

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
        self.credit.checked_sub(READS_PER_HEDGE).map(|left| self.credit = left).is_some()
    }
}

impl Hedged {
    pub fn new(store: Arc<dyn Upstream>, hedges: IntCounter) -> Self {
        Self { store, objects: Mutex::default(), others: Mutex::default(), hedges }
    }

    /// Each try is timed from its own start, so that a rescued straggler does not raise the bar for the next.
    async fn timed(&self, request: Request, history: &Mutex<History>) -> Result<Response, Failure> {
        let start = Instant::now();
        let answer = self.store.send(request).await;
        if !is_passing(&answer) {
            history.lock().record(start.elapsed());
        }
        answer
    }
}

#[async_trait]
impl Upstream for Hedged {
    async fn send(&self, request: Request) -> Result<Response, Failure> {
        if !request.is_read() {
            return self.store.send(request).await;
        }
        let is_object = matches!(request.operation, Operation::GetObject | Operation::HeadObject);
        let history = if is_object { &self.objects } else { &self.others };
        let Some(patience) = history.lock().patience else {
            return self.timed(request, history).await;
        };
        let mut first = pin!(self.timed(request.without_payload(), history));
        if let Ok(answer) = timeout(patience, &mut first).await {
            return answer;
        }
        if !history.lock().pay_for_hedge() {
            return first.await;
        }
        self.hedges.inc();
        let second = pin!(self.timed(request, history));
        let (Either::Left((answer, other)) | Either::Right((answer, other))) = select(first, second).await;
        if is_passing(&answer) { other.await } else { answer }
    }
}
