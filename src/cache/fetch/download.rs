//! A fill's connection to the upstream: it turns one body after another into the bytes of blocks.

use std::cmp::Ordering;
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::time::{Instant, timeout};

use super::origin::Bytestream;
use super::pinned::PinnedVersion;
use super::ranges;
use super::shared_cache::{EarlyGet, Receipt};
use crate::cache::base::span::Span;
use crate::cache::blocks::pending::FillError;
use crate::s3::Error;
use crate::upstream::progress::{Breaks, next_piece_of};

pub struct Download {
    object: PinnedVersion,
    is_prefetch: bool,
    /// The open body. Its `span` shrinks from the front as it is read.
    stream: Option<Bytestream>,
    /// Bytes that were taken from `stream` and are in no block yet. They end where `stream.span` starts.
    piece: Bytes,
    /// Which of the primary and its replicas is asked first: the one after the last whose body broke.
    first_turn: usize,
    breaks: Breaks,
    /// Set while `stream` comes from a shared cache.
    receipt: Option<Receipt>,
    early: Option<EarlyGet>,
    /// How many more bodies may come from the shared cache.
    shared_bodies_left: u8,
}

/// The first, and one after that has broken, since the load balancer may then choose another node.
const SHARED_BODIES: u8 = 2;

/// What a download begins with.
pub enum Start {
    /// The body of the store's answer to a lookup.
    Body(Bytestream),
    /// A GET that was sent beside a lookup.
    Early(EarlyGet),
    Request,
}

pub enum Progress {
    BlockComplete,
    /// The body broke. The rest may be asked for after this pause.
    ResumeAfter(Duration),
}

impl Download {
    pub fn new(object: PinnedVersion, is_prefetch: bool, start: Start) -> Self {
        let (stream, early) = match start {
            Start::Body(stream) => (Some(stream), None),
            Start::Early(early) => (None, Some(early)),
            Start::Request => (None, None),
        };
        Self {
            object,
            is_prefetch,
            stream,
            piece: Bytes::new(),
            first_turn: 0,
            breaks: Breaks::default(),
            receipt: None,
            early,
            shared_bodies_left: SHARED_BODIES,
        }
    }

    pub fn is_from_shared_cache(&self) -> bool {
        self.receipt.is_some()
    }

    /// Sends a request for the start of `rest`, unless a body is open already.
    pub async fn connect(&mut self, rest: &Span) -> Result<(), FillError> {
        if self.stream.is_some() {
            return Ok(());
        }
        let (name, head) = (&self.object.handle, self.object.head());
        let request = || {
            let mut request = name.requester.object_request(&name.entry, Some(ranges::for_fill(rest)));
            request.is_prefetch = self.is_prefetch;
            request
        };
        let mut stream = None;
        if let Some(early) = self.early.take() {
            match early.accept(head, rest.start).await {
                Ok(accepted) => stream = Some(accepted),
                Err(may_ask_again) => self.shared_bodies_left = may_ask_again.into(),
            }
        }
        if stream.is_none()
            && self.shared_bodies_left > 0
            && let Some(shared) = name.shared_cache(Some(head))
        {
            stream = shared.fetch(request, head, rest.start).await;
        }
        let (stream, receipt) = match stream {
            Some(stream) => stream,
            None => {
                let origin = &name.requester.origin;
                (origin.fetch(request, head, rest.start, self.first_turn).await?, None)
            }
        };
        self.shared_bodies_left = match receipt {
            Some(_) => self.shared_bodies_left.saturating_sub(1),
            None => 0,
        };
        self.stream = Some(stream);
        self.receipt = receipt;
        Ok(())
    }

    /// Appends to `data`, which holds the start of `block`, until the block is complete or the body breaks.
    /// `fill_end` is where the fill's last block ends.
    pub async fn read_block(&mut self, data: &mut Vec<u8>, block: &Span, fill_end: u64) -> Result<Progress, FillError> {
        let offset = block.start + data.len() as u64;
        // A fill that took over a lookup's body can span two stripes, and a request that resumed it covers only one.
        if self.stream.as_ref().is_some_and(|stream| stream.span.end <= offset) {
            self.close().await;
        }
        self.connect(&(offset..fill_end)).await?;
        if let Some(longest) = self.receipt.as_ref().map(Receipt::block_timeout) {
            return Ok(self.read_shared_block(data, block, longest).await);
        }
        let Err(error) = self.copy_from_body(data, block).await else {
            return Ok(Progress::BlockComplete);
        };
        self.first_turn = self.stream.take().map_or(0, |stream| stream.turn + 1);
        self.piece = Bytes::new();
        match self.breaks.pause_after(block.start + data.len() as u64) {
            Some(pause) => Ok(Progress::ResumeAfter(pause)),
            None => Err(FillError::Failed(error)),
        }
    }

    /// A shared cache's failure never ends a fill, and uses up none of the breaks that the store is allowed.
    async fn read_shared_block(&mut self, data: &mut Vec<u8>, block: &Span, longest: Duration) -> Progress {
        let (began, had) = (Instant::now(), data.len());
        let copied = timeout(longest, self.copy_from_body(data, block)).await;
        if let Some(receipt) = &self.receipt {
            match &copied {
                Ok(Ok(())) => {
                    receipt.note_block((data.len() - had) as u64);
                    return Progress::BlockComplete;
                }
                Ok(Err(error)) => receipt.fail("failed", &error.to_string()),
                Err(_) => receipt.time_out(began),
            }
        }
        if copied.is_err() {
            self.shared_bodies_left = 0;
        }
        self.stream = None;
        self.receipt = None;
        self.piece = Bytes::new();
        Progress::ResumeAfter(Duration::ZERO)
    }

    async fn copy_from_body(&mut self, data: &mut Vec<u8>, block: &Span) -> Result<(), Error> {
        let Some(stream) = &mut self.stream else {
            return Err(Error::internal("A fill has no body to read."));
        };
        loop {
            let offset = block.start + data.len() as u64;
            if offset == block.end {
                return Ok(());
            }
            if self.piece.is_empty() {
                self.piece = next_piece_of(&mut stream.body, &mut stream.span).await?;
            }
            let piece_length = self.piece.len() as u64;
            let piece_start = stream.span.start - piece_length;
            match piece_start.cmp(&offset) {
                // These bytes are cached already, or come from a store that ignores `Range`.
                Ordering::Less => self.piece.advance(piece_length.min(offset - piece_start) as usize),
                Ordering::Equal => {
                    let count = piece_length.min(block.end - offset) as usize;
                    data.extend_from_slice(&self.piece[..count]);
                    self.piece.advance(count);
                }
                Ordering::Greater => return Err(Error::internal("A fill's body is past the bytes that it needs.")),
            }
        }
    }

    /// Lets go of the open body. Its connection can be used again only if the body's end has been seen.
    pub async fn close(&mut self) {
        self.piece = Bytes::new();
        let receipt = self.receipt.take();
        if let Some(mut stream) = self.stream.take()
            && stream.span.is_empty()
        {
            let longest = receipt.map_or(Duration::MAX, |receipt| receipt.block_timeout());
            let _ = timeout(longest, stream.body.next_piece()).await;
        }
    }
}
