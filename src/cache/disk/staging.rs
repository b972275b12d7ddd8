//! The buffers that the reading threads fill, aligned for `O_DIRECT`. Those threads must allocate no blocks themselves:
//! each one's heap would keep tens of megabytes.

use std::io;
use std::ops::Range;

use parking_lot::Mutex;

use super::format::BLOCK;

/// A filesystem that needs more refuses the first read, and then gets no other.
const ALIGNMENT: usize = 4096;
/// A page for the checksums, one for each end of the extent, and one for aligning the buffer itself.
const MARGIN: usize = 4 * ALIGNMENT;

/// A pool of buffers of one size, outside the budget.
pub struct Buffers {
    size: usize,
    most_spare: usize,
    spare: Mutex<Vec<Buffer>>,
}

pub struct Buffer {
    space: Vec<u8>,
    filled: Range<usize>,
}

impl Buffers {
    /// Each holds the extent of as many `blocks`.
    pub const fn new(blocks: usize, most_spare: usize) -> Self {
        Self {
            size: blocks * BLOCK as usize + MARGIN,
            most_spare,
            spare: Mutex::new(Vec::new()),
        }
    }

    pub fn take(&self) -> Buffer {
        let spare = self.spare.lock().pop();
        spare.unwrap_or_else(|| Buffer {
            space: vec![0; self.size],
            filled: 0..0,
        })
    }

    pub fn give_back(&self, buffer: Buffer) {
        let mut spare = self.spare.lock();
        if spare.len() < self.most_spare {
            spare.push(buffer);
        }
    }
}

impl Buffer {
    /// `extent` may be cut short by the file's end.
    pub fn fill(
        mut self,
        extent: Range<u64>,
        read_at: impl FnOnce(&mut [u8], u64) -> io::Result<usize>,
    ) -> io::Result<Self> {
        let start = self.space.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let margin = extent.start as usize % ALIGNMENT;
        let length = margin + (extent.end - extent.start) as usize;
        let aligned = self.space.get_mut(start..start + length.next_multiple_of(ALIGNMENT));
        let count = read_at(aligned.ok_or(io::ErrorKind::InvalidData)?, extent.start - margin as u64)?;
        self.filled = start + margin..start + count.clamp(margin, length);
        Ok(self)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.space[self.filled.clone()]
    }
}
