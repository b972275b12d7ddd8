//! Moments that never tie, so that "sent after" has one answer however coarse the clock is.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Duration;

use tokio::time::Instant;

/// Nanoseconds since the cache opened. Negative for what a cache further up learned before that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(i64);

fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Moment {
    pub fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }

    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

#[derive(Debug, Default)]
pub struct SharedMoment(AtomicI64);

impl SharedMoment {
    pub fn load(&self) -> Moment {
        Moment(self.0.load(Relaxed))
    }

    pub fn store(&self, moment: Moment) {
        self.0.store(moment.0, Relaxed);
    }
}

#[derive(Debug)]
pub struct Timeline {
    opened: Instant,
    latest: AtomicU64,
}

impl Default for Timeline {
    fn default() -> Self {
        Self {
            opened: Instant::now(),
            latest: AtomicU64::new(0),
        }
    }
}

impl Timeline {
    /// For measuring ages. It writes nothing, so hits on several cores do not contend.
    pub fn now(&self) -> Moment {
        Moment(nanos(self.opened.elapsed()))
    }

    /// Later than every moment marked before.
    pub fn mark(&self) -> Moment {
        let now = self.now().0.unsigned_abs();
        let next = |latest: u64| now.max(latest + 1);
        let (Ok(latest) | Err(latest)) = self.latest.fetch_update(Relaxed, Relaxed, |latest| Some(next(latest)));
        Moment(next(latest).cast_signed())
    }
}
