//! The stream that hyper reads and writes, which reports to the connection's [`Activity`].
//!
//! A large hit is copied into the socket. Sending by reference took 25 to 55% less CPU, but neither way of doing so is
//! used:
//!
//! - With `vmsplice`, a local client reads memory that is in no CPU's cache, and is served 20 to 45% slower.
//! - With `sendfile`, the socket shares the file's pages, so damage after the checksum would reach the client.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::activity::Activity;
use super::header_case;

/// hyper's read buffer starts at this size. It stays within twice that until a head or a single read is this large.
pub const NARROW_BUFFER: usize = 8 << 10;
/// A head, and as many pieces of a body as hyper queues.
const MAX_SLICES: usize = 17;
/// Copying a body this small behind its head costs less than a vectored write.
const WORTH_COPYING: usize = 8 << 10;
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

pub struct Socket<'a, S> {
    stream: &'a mut S,
    /// Taken from the stream already, but not yet seen by hyper.
    read_ahead: Bytes,
    activity: &'a Activity,
    unsent_continue: &'static [u8],
}

impl<'a, S: Stream> Socket<'a, S> {
    pub fn new(stream: &'a mut S, read_ahead: Bytes, activity: &'a Activity) -> Self {
        Self {
            stream,
            read_ahead,
            activity,
            unsent_continue: CONTINUE,
        }
    }

    fn widen_buffer(&self) -> io::Result<()> {
        if self.activity.widen_buffer() {
            Ok(())
        } else {
            Err(io::ErrorKind::OutOfMemory.into())
        }
    }

    /// hyper takes a new response only when no body is queued, so the first slice is the head, and no object's data.
    fn poll_write_head(&mut self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let stream = Pin::new(&mut *self.stream);
        let Some((head, body)) = slices.split_first() else {
            return stream.poll_write_vectored(cx, slices);
        };
        let body_length: usize = body.iter().map(|slice| slice.len()).sum();
        let is_small = body_length <= WORTH_COPYING;
        let mut start = Vec::with_capacity(head.len() + if is_small { body_length } else { 0 });
        start.extend_from_slice(head);
        header_case::respell(&mut start);
        let result = if is_small {
            body.iter().for_each(|slice| start.extend_from_slice(slice));
            stream.poll_write(cx, &start)
        } else {
            let mut all = [IoSlice::new(&start); MAX_SLICES];
            let count = slices.len().min(MAX_SLICES);
            all[1..count].copy_from_slice(&body[..count - 1]);
            stream.poll_write_vectored(cx, &all[..count])
        };
        if result.is_ready() {
            self.activity.note_head_written();
        }
        result
    }

    /// hyper flushes its stream only when its own queue is empty, so this never lands inside another answer.
    fn poll_continue(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent_continue.is_empty() {
            let unsent = self.unsent_continue;
            let written = ready!(Pin::new(&mut *self).poll_write(cx, unsent))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.unsent_continue = unsent.get(written..).ok_or(io::ErrorKind::WriteZero)?;
        }
        self.unsent_continue = CONTINUE;
        self.activity.note_continue_sent();
        cx.waker().wake_by_ref();
        Poll::Ready(Ok(()))
    }

    /// Fails once the client of a running request has hung up, which ends the request. hyper's own check would cost
    /// each hit a new read buffer. A byte of a next request is kept for it.
    fn check_client(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        if !self.activity.is_answering() || !self.read_ahead.is_empty() {
            return Ok(());
        }
        let mut space = [0];
        let mut byte = ReadBuf::new(&mut space);
        if Pin::new(&mut *self.stream).poll_read(cx, &mut byte)?.is_ready() {
            if byte.filled().is_empty() {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            self.read_ahead = Bytes::copy_from_slice(byte.filled());
        }
        Ok(())
    }
}

impl<S: Stream> AsyncRead for Socket<'_, S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let space = buffer.remaining();
        if space > 2 * NARROW_BUFFER {
            self.widen_buffer()?;
        }
        if self.read_ahead.is_empty() {
            ready!(Pin::new(&mut *self.stream).poll_read(cx, buffer))?;
        } else {
            let length = space.min(self.read_ahead.len());
            buffer.put_slice(&self.read_ahead.split_to(length));
        }
        let head_bytes = self.activity.note_read(space - buffer.remaining());
        if head_bytes > NARROW_BUFFER {
            self.widen_buffer()?;
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncWrite for Socket<'_, S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut *self.stream).poll_write(cx, data);
        self.activity.note_write(&result);
        result
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = if self.activity.has_new_head() {
            self.poll_write_head(cx, slices)
        } else {
            Pin::new(&mut *self.stream).poll_write_vectored(cx, slices)
        };
        self.activity.note_write(&result);
        result
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_client(cx)?;
        if self.activity.owes_continue() {
            ready!(self.poll_continue(cx))?;
        }
        let result = Pin::new(&mut *self.stream).poll_flush(cx);
        // hyper flushes on every wake-up, so a flush with nothing to send is no progress.
        if result.is_pending() != self.activity.is_blocked() {
            self.activity.note_write(&result);
        }
        result
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
