//! Tells when the sender of a body has gone silent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

pub struct Stalled;

/// Runs only while the reader is waiting: a reader that pauses is no fault of the sender's.
pub struct StallTimer {
    longest: Duration,
    alarm: Pin<Box<Sleep>>,
    is_waiting: bool,
}

impl StallTimer {
    pub fn new(longest: Duration) -> Self {
        Self {
            longest,
            alarm: Box::pin(sleep(longest)),
            is_waiting: false,
        }
    }

    /// Passes on the outcome of polling the body, unless that has been pending for too long.
    pub fn watch<T>(&mut self, polled: Poll<T>, cx: &mut Context<'_>) -> Poll<Result<T, Stalled>> {
        let was_waiting = std::mem::replace(&mut self.is_waiting, polled.is_pending());
        if polled.is_ready() {
            return polled.map(Ok);
        }
        if !was_waiting {
            self.alarm.as_mut().reset(Instant::now() + self.longest);
        }
        ready!(self.alarm.as_mut().poll(cx));
        Poll::Ready(Err(Stalled))
    }
}
