//! The places in the log that a read needs, and which of them lie side by side.

use std::ops::Range;

use super::format::Location;
use super::index::within_block;
use super::shared::Shared;
use crate::cache::base::span::Span;

/// A span of one block in a segment.
#[derive(Clone)]
pub struct Piece {
    pub segment: u32,
    pub location: Location,
    /// Counted from the block's start.
    pub wanted: Range<usize>,
}

impl Piece {
    pub fn new(segment: u32, location: Location, span: &Span) -> Self {
        Self {
            segment,
            location,
            wanted: within_block(location.key, span),
        }
    }

    pub fn extent(&self) -> Range<u64> {
        self.location.extent(&self.wanted)
    }

    pub fn is_followed_by(&self, next: &Self) -> bool {
        self.segment == next.segment && self.extent().end == next.extent().start
    }
}

/// What pieces that lie side by side take of their file.
pub fn extent_of(run: &[Piece]) -> Range<u64> {
    run[0].extent().start..run[run.len() - 1].extent().end
}

/// Has the kernel load what `pieces` need, in as few calls as may be.
pub fn load_ahead(shared: &Shared, pieces: &[Piece]) {
    for run in pieces.chunk_by(Piece::is_followed_by) {
        let (Some(file), Some(last)) = (shared.data_file(run[0].segment), run.last()) else {
            continue;
        };
        let [bytes, checksums] = last.location.parts(&last.wanted);
        shared.directory.load_ahead(&file, run[0].extent().start..bytes.end);
        shared.directory.load_ahead(&file, checksums);
    }
}
