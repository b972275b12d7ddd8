//! How a response's body has its connection send bytes from a file, around hyper.
//!
//! hyper counts a body's bytes, so it is then handed as many stand-ins, which the connection drops in place of writing
//! them. The body and the connection run in one task, which the connection wakes when it is done.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Poll;

use bytes::Bytes;
use parking_lot::Mutex;

/// Sends a part of this span, which counts from the transfer's start. It gives 0 if it can send no more.
type Source = Box<dyn FnMut(BorrowedFd<'_>, std::ops::Range<u64>) -> io::Result<usize> + Send>;

/// Never read or written, so it takes no memory.
static STAND_INS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; 2 << 20]);

#[derive(Default)]
pub struct Outlet {
    source: Mutex<Option<Source>>,
    is_sending: AtomicBool,
    /// What the socket has taken, and hyper has yet to write the stand-ins of.
    sent: AtomicUsize,
}

impl Outlet {
    /// Sends what `source` gives, after all that hyper holds. The result must be the body's next piece.
    pub async fn send(
        &self,
        source: impl FnMut(BorrowedFd<'_>, std::ops::Range<u64>) -> io::Result<usize> + Send + 'static,
    ) -> Bytes {
        *self.source.lock() = Some(Box::new(source));
        self.is_sending.store(true, Relaxed);
        let mut is_first_poll = true;
        std::future::poll_fn(|cx| {
            if std::mem::take(&mut is_first_poll) {
                // hyper does not always flush after it has polled a body.
                cx.waker().wake_by_ref();
            }
            if self.is_sending() {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        })
        .await;
        Bytes::from_static(&STAND_INS[..self.sent.load(Relaxed)])
    }

    pub fn is_sending(&self) -> bool {
        self.is_sending.load(Relaxed)
    }

    /// For the connection, once hyper has flushed. It fails only with `WouldBlock`.
    pub fn send_next(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let mut source = self.source.lock();
        let rest = self.sent.load(Relaxed) as u64..STAND_INS.len() as u64;
        match source.as_mut().map(|source| source(socket, rest)) {
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
            Some(Ok(count @ 1..)) => _ = self.sent.fetch_add(count, Relaxed),
            // The rest goes the usual way, which meets any fault again.
            _ => {
                *source = None;
                self.is_sending.store(false, Relaxed);
            }
        }
        Ok(())
    }

    /// How many of the first `length` bytes that hyper writes are stand-ins. `None` if there are none.
    pub fn drop_stand_ins(&self, length: usize) -> Option<usize> {
        let sent = std::num::NonZero::new(self.sent.load(Relaxed))?.get();
        self.sent.store(sent.saturating_sub(length), Relaxed);
        Some(sent.min(length))
    }
}

impl std::fmt::Debug for Outlet {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Outlet")
    }
}
