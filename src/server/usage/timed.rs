//! Times the two parts of a request that can wait for the upstream: its answer's head, and a streaming body.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::cause::Cause;
use super::clock::{Stopwatch, Waited};
use super::entry::{Content, Entry, KeyCounters, Lesson};
use super::ledger::Ledger;
use crate::cache::poll_and_classify;
use crate::s3::{Body, Error, Name};

/// A long body is booked in steps, so that it shows before it has ended.
const BYTES_PER_BOOKING: u64 = 8 << 20;

/// Times a request until the proxy has the head of its answer.
pub(super) struct TimedHead<'a> {
    ledger: &'a Ledger,
    stopwatch: Stopwatch,
    /// Where the wait is booked if the client hangs up first.
    cause: Cause,
    key: Option<&'a Arc<KeyCounters>>,
}

impl<'a> TimedHead<'a> {
    pub fn new(ledger: &'a Ledger, cause: Cause, key: Option<&'a Arc<KeyCounters>>) -> Self {
        Self {
            ledger,
            stopwatch: Stopwatch::default(),
            cause,
            key,
        }
    }

    pub fn set_waiting(&mut self, is_waiting: bool) {
        self.stopwatch.set_waiting(&self.ledger.clock, is_waiting);
    }

    pub fn finish(&mut self) -> Waited {
        self.stopwatch.take(&self.ledger.clock)
    }
}

impl Drop for TimedHead<'_> {
    /// A client that gives up has waited too, and has taken its share of the time from those who waited beside it. Its
    /// event is dropped with its request, so its wait is booked to `/`, which stands for the whole store.
    fn drop(&mut self) {
        let waited = self.finish();
        if waited.own.is_zero() {
            return;
        }
        self.ledger.book(&mut Entry {
            name: Name::service(),
            key: self.key.cloned(),
            cause: Some(self.cause),
            content: Content::Error,
            requests: 0,
            bytes: 0,
            waited,
            lesson: Lesson::default(),
        });
    }
}

/// A body that counts the bytes that the connection takes from it, and the time in which the upstream has none to give.
pub(super) struct TimedBody {
    body: Body,
    ledger: Arc<Ledger>,
    entry: Entry,
    /// The `cache` label under which it is counted if it breaks off.
    cache: &'static str,
    stopwatch: Stopwatch,
}

impl TimedBody {
    pub fn new(body: Body, ledger: Arc<Ledger>, entry: Entry, cache: &'static str) -> Self {
        Self {
            body,
            ledger,
            entry,
            cache,
            stopwatch: Stopwatch::default(),
        }
    }

    fn book(&mut self) {
        let waited = self.stopwatch.take(&self.ledger.clock);
        self.entry.waited.own += waited.own;
        self.entry.waited.share += waited.share;
        self.ledger.book(&mut self.entry);
    }
}

impl http_body::Body for TimedBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = &mut *self;
        let (polled, awaits_upstream) = poll_and_classify(|| Pin::new(&mut this.body).poll_frame(cx));
        this.stopwatch.set_waiting(&this.ledger.clock, awaits_upstream);
        if awaits_upstream {
            // The bytes of a hit can be evicted before its client has taken them, and are then fetched again.
            this.entry.cause.get_or_insert(Cause::Miss);
        }
        match &polled {
            Poll::Ready(Some(Ok(frame))) => {
                this.entry.bytes += frame.data_ref().map_or(0, |data| data.len() as u64);
                if this.entry.bytes >= BYTES_PER_BOOKING {
                    this.book();
                }
            }
            Poll::Ready(Some(Err(error))) => this.ledger.note_broken_body(this.cache, error),
            Poll::Ready(None) | Poll::Pending => {}
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for TimedBody {
    fn drop(&mut self) {
        self.book();
    }
}
