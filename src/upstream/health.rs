//! What a store's latest answers say about it.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long a SlowDown holds. S3 sheds load for seconds at a time.
const THROTTLED_FOR: Duration = Duration::from_secs(2);
/// A working store counts as failing after this many refusals in a row. A single one is routine, since a policy may
/// forbid some names.
const REFUSALS_IN_A_ROW: u32 = 3;
/// An outage fails every request, so failures are logged at most this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HealthStatus {
    /// No answer has yet shown whether the store works.
    #[default]
    Unknown,
    Working,
    /// The latest request got no answer, or one that tells of an outage.
    Failing,
    /// The store answers, but refuses or redirects every request, or does not accept the proxy's credentials.
    Refusing,
}

#[derive(Clone, Debug, Default)]
pub struct HealthReport {
    /// Lasts until an answer changes it, however long the store is left alone.
    pub status: HealthStatus,
    /// When the latest request that bears on `status` was answered or failed.
    pub checked: Option<Instant>,
    /// Stays after the store has recovered.
    pub last_error: Option<LastError>,
    /// Tries that failed, were refused by a store that refuses everything, or whose body was cut.
    pub errors: u64,
    /// The part of the bytes received that were the bodies of errors.
    pub error_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct LastError {
    /// Holds no secret and no object's name, but may hold the store's own text.
    pub cause: String,
    pub time: SystemTime,
}

pub struct Health {
    upstream: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    report: HealthReport,
    has_worked: bool,
    refusals_in_a_row: u32,
    failed_at: Option<Instant>,
    throttled_at: Option<Instant>,
    logged_at: Option<Instant>,
}

impl State {
    fn record_error(&mut self, status: HealthStatus, cause: &str) {
        self.failed_at = Some(Instant::now());
        self.report.checked = self.failed_at;
        self.report.status = status;
        self.report.errors += 1;
        self.report.last_error = Some(LastError {
            cause: cause.to_owned(),
            time: SystemTime::now(),
        });
    }

    /// The store has answered, which ends an outage, but the answer does not show that it allows anything.
    fn record_contact(&mut self) {
        self.report.checked = Some(Instant::now());
        if self.report.status == HealthStatus::Failing {
            self.report.status = if self.has_worked {
                HealthStatus::Working
            } else {
                HealthStatus::Unknown
            };
        }
    }

    fn take_turn_to_log(&mut self) -> bool {
        let is_due = self.logged_at.is_none_or(|time| time.elapsed() >= LOG_INTERVAL);
        if is_due {
            self.logged_at = Some(Instant::now());
        }
        is_due
    }
}

impl Health {
    pub(super) fn new(upstream: &str) -> Self {
        Self {
            upstream: upstream.to_owned(),
            state: Mutex::default(),
        }
    }

    pub fn report(&self) -> HealthReport {
        self.state.lock().report.clone()
    }

    pub(super) fn is_throttled(&self) -> bool {
        let throttled_at = self.state.lock().throttled_at;
        throttled_at.is_some_and(|time| time.elapsed() < THROTTLED_FOR)
    }

    pub(super) fn record_throttling(&self) {
        self.state.lock().throttled_at = Some(Instant::now());
    }

    pub(super) fn count_error_bytes(&self, bytes: u64) {
        self.state.lock().report.error_bytes += bytes;
    }

    /// `answered` is when the store was last heard from for this request. A slow client may take the end of a body long
    /// after that, and such a success must not hide a failure that came in between.
    pub(super) fn record_success(&self, answered: Instant) {
        let mut state = self.state.lock();
        state.has_worked = true;
        if state.failed_at.is_none_or(|failed| failed <= answered) {
            state.refusals_in_a_row = 0;
            state.report.status = HealthStatus::Working;
            state.report.checked = state.report.checked.max(Some(answered));
        }
    }

    pub(super) fn record_contact(&self) {
        self.state.lock().record_contact();
    }

    pub(super) fn record_failure(&self, cause: &str) {
        let mut state = self.state.lock();
        state.record_error(HealthStatus::Failing, cause);
        if state.take_turn_to_log() {
            drop(state);
            tracing::warn!(upstream = self.upstream, why = ?cause, "a request to the upstream failed");
        }
    }

    /// For a refusal or a redirect that may concern only the name that was asked for. Credentials that may
    /// only read are common, so refused writes do not make a working store a failing one.
    pub(super) fn record_refusal(&self, code: &str, is_write: bool) {
        let mut state = self.state.lock();
        state.refusals_in_a_row = state.refusals_in_a_row.saturating_add(u32::from(!is_write));
        if state.report.status == HealthStatus::Refusing {
            // The first refusal keeps its place, since that of a HEAD names no cause.
            state.report.errors += 1;
            state.record_contact();
        } else if state.has_worked && state.refusals_in_a_row < REFUSALS_IN_A_ROW {
            state.record_contact();
        } else {
            let cause = format!("The upstream keeps answering {code}.");
            state.record_error(HealthStatus::Refusing, &cause);
        }
    }

    pub(super) fn record_refused_credentials(&self, cause: &str) {
        let mut state = self.state.lock();
        let is_new = state.report.status != HealthStatus::Refusing;
        state.record_error(HealthStatus::Refusing, cause);
        drop(state);
        if is_new {
            tracing::warn!(upstream = self.upstream, why = ?cause, "the upstream refuses the proxy's credentials");
        }
    }
}
