//! Books what became of each request: in the metrics, for the status page, and with the breaker.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use prometheus::{IntCounter, IntCounterVec};
use tokio::time::Instant;

use super::breaker::{Breaker, Turn};
use crate::cache::fetch::tuning::SHARED_BLOCK_TIMEOUT;
use crate::metrics::Metrics;

/// What lies between this proxy and the shared cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Plain,
    Tls,
    /// Another run of this user on this machine. It fetches with the asker's own identity, and the link itself notices
    /// if that run hangs. So it is never late: it is as slow as the store.
    Local,
}

pub struct Outcomes {
    link: Link,
    requests: IntCounterVec,
    bytes: IntCounter,
    last_error: Mutex<Option<(String, SystemTime)>>,
}

impl Outcomes {
    pub fn new(link: Link, metrics: &Metrics) -> Arc<Self> {
        Arc::new(Self {
            link,
            requests: metrics.shared_cache_requests.clone(),
            bytes: metrics.shared_cache_bytes.clone(),
            last_error: Mutex::default(),
        })
    }

    pub fn count(&self, outcome: &str) {
        self.requests.with_label_values(&[outcome]).inc();
    }

    pub fn last_error(&self) -> Option<(String, SystemTime)> {
        self.last_error.lock().clone()
    }
}

/// Goes with one request, and then with the body of its answer.
pub struct Receipt {
    pub(super) outcomes: Arc<Outcomes>,
    breaker: Arc<Mutex<Breaker>>,
    pub(super) sent: Instant,
    pub(super) is_late: bool,
    /// `None` once the request has failed. A trial that is dropped with no verdict is given back.
    turn: Mutex<Option<Turn>>,
}

impl Receipt {
    pub(super) fn new(outcomes: &Arc<Outcomes>, breaker: &Arc<Mutex<Breaker>>, turn: Turn) -> Self {
        Self {
            outcomes: outcomes.clone(),
            breaker: breaker.clone(),
            sent: Instant::now(),
            is_late: false,
            turn: Mutex::new(Some(turn)),
        }
    }

    /// The longest that one block of the body may take.
    pub fn block_timeout(&self) -> Duration {
        if self.outcomes.link == Link::Local {
            Duration::MAX
        } else {
            SHARED_BLOCK_TIMEOUT
        }
    }

    pub fn note_block(&self, bytes: u64) {
        self.outcomes.bytes.inc_by(bytes);
        if !self.is_late {
            self.breaker.lock().note_success();
        }
    }

    pub fn fail(&self, outcome: &str, cause: &str) {
        self.note_failure(outcome, cause, self.sent, false);
    }

    pub fn time_out(&self, since: Instant) {
        self.note_failure("slow", "it did not answer in time", since, true);
    }

    fn note_failure(&self, outcome: &str, cause: &str, since: Instant, is_timeout: bool) {
        self.outcomes.count(outcome);
        self.turn.lock().take();
        *self.outcomes.last_error.lock() = Some((cause.to_owned(), SystemTime::now()));
        let has_opened = self.breaker.lock().note_failure(since, is_timeout);
        // A run's log goes to its user's terminal, where the end of another run is no news.
        if has_opened && self.outcomes.link != Link::Local {
            tracing::warn!(why = ?cause, "leaving the shared cache alone for a while, and asking the store");
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(turn) = self.turn.get_mut().take() {
            self.breaker.lock().give_back(turn);
        }
    }
}
