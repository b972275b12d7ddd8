//! A circuit breaker: it leaves a shared cache alone while that does not help, and then tries it with one request.

use std::time::Duration;

use tokio::time::Instant;

/// The breaker opens after this many failures in a row. One bad node among several good ones seldom gets that far.
const MOST_FAILURES: u32 = 5;
pub const FIRST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Breaker {
    failures: u32,
    last_success: Option<Instant>,
    /// The length of the last pause, and when the next trial is due. `None` while the breaker is closed.
    pause: Option<(Duration, Instant)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Ordinary,
    /// The one request after a pause of this length.
    Trial(Duration),
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.pause.is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some_and(|(_, until)| Instant::now() < until)
    }

    /// `None` during a pause. A trial begins the next pause, which is twice as long, and only a success ends that.
    pub fn take_turn(&mut self, longest_pause: Duration) -> Option<Turn> {
        if self.is_paused() {
            return None;
        }
        let Some((last, _)) = self.pause else {
            return Some(Turn::Ordinary);
        };
        let pause = (2 * last).min(longest_pause);
        self.pause = Some((pause, Instant::now() + pause));
        Some(Turn::Trial(last))
    }

    /// A trial has shown nothing, so the next request may try at once.
    pub fn give_back(&mut self, turn: Turn) {
        if let (Turn::Trial(last), Some(pause)) = (turn, &mut self.pause) {
            *pause = (last, Instant::now());
        }
    }

    pub fn note_success(&mut self) {
        *self = Self {
            last_success: Some(Instant::now()),
            ..Self::default()
        };
    }

    /// Notes that what began at `since` has failed. A timeout has cost as much as a whole row of other failures. True
    /// if this opens the breaker.
    pub fn note_failure(&mut self, since: Instant, is_timeout: bool) -> bool {
        // If other requests were served meanwhile, the fault is that of one node, and the load balancer's to mend.
        if self.is_open() || self.last_success.is_some_and(|success| success > since) {
            return false;
        }
        self.failures += if is_timeout { MOST_FAILURES } else { 1 };
        if self.failures >= MOST_FAILURES {
            self.pause = Some((FIRST_PAUSE, Instant::now() + FIRST_PAUSE));
        }
        self.is_open()
    }
}
