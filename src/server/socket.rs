//! The stream that hyper reads and writes, which reports to the connection's [`Activity`].

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::activity::Activity;

/// hyper's read buffer starts at this size. It stays within twice that until a head or a single read is this large.
pub(super) const NARROW_BUFFER: usize = 8 << 10;
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

pub(super) struct Socket<'a, S> {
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

    /// hyper flushes its stream only when its own queue is empty, so this never lands inside another answer.
    fn poll_continue(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent_continue.is_empty() {
            let unsent = self.unsent_continue;
            let written = ready!(Pin::new(&mut *self).poll_write(cx, unsent))?;
            self.unsent_continue = unsent
                .get(written..)
                .filter(|_| written > 0)
                .ok_or(io::ErrorKind::WriteZero)?;
        }
        self.unsent_continue = CONTINUE;
        self.activity.note_continue_sent();
        cx.waker().wake_by_ref();
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncRead for Socket<'_, S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let pay_if = |is_wide: bool, activity: &Activity| match is_wide && !activity.widen_buffer() {
            true => Err(io::Error::from(io::ErrorKind::OutOfMemory)),
            false => Ok(()),
        };
        pay_if(room > 2 * NARROW_BUFFER, self.activity)?;
        if self.read_ahead.is_empty() {
            ready!(Pin::new(&mut *self.stream).poll_read(cx, buffer))?;
        } else {
            let length = room.min(self.read_ahead.len());
            buffer.put_slice(&self.read_ahead.split_to(length));
        }
        let head_bytes = self.activity.note_read(room - buffer.remaining());
        Poll::Ready(pay_if(head_bytes > NARROW_BUFFER, self.activity))
    }
}

impl<S: Stream> AsyncWrite for Socket<'_, S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut *self.stream).poll_write(cx, data);
        self.activity.note_write(result.is_pending());
        result
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut *self.stream).poll_write_vectored(cx, slices);
        self.activity.note_write(result.is_pending());
        result
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.activity.owes_continue() {
            ready!(self.poll_continue(cx))?;
        }
        let result = Pin::new(&mut *self.stream).poll_flush(cx);
        // hyper flushes on every wake-up, so a flush with nothing to send is no progress.
        if result.is_pending() != self.activity.is_blocked() {
            self.activity.note_write(result.is_pending());
        }
        result
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
