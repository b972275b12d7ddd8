//! The buffers that the reading threads fill, aligned for `O_DIRECT`. Those threads must allocate no blocks themselves:
//! each one's heap would keep tens of megabytes.

use std::io;
use std::ops::Range;

use parking_lot::Mutex;

use super::format::BLOCK;

/// A filesystem that needs more refuses the first read, and then gets no other.
const ALIGNMENT: usize = 4096;
/// A block, with a page for its checksums, for each of its ends, and for aligning the buffer itself.
const BUFFER: usize = BLOCK as usize + 4 * ALIGNMENT;
/// 9 MiB, outside the budget.
const MOST_SPARE: usize = 32;

#[derive(Default)]
pub struct Buffers(Mutex<Vec<Buffer>>);

pub struct Buffer {
    space: Vec<u8>,
    filled: Range<usize>,
}

impl Buffers {
    pub fn take(&self) -> Buffer {
        let spare = self.0.lock().pop();
        spare.unwrap_or_else(|| Buffer {
            space: vec![0; BUFFER],
            filled: 0..0,
        })
    }

    pub fn give_back(&self, buffer: Buffer) {
        let mut spare = self.0.lock();
        if spare.len() < MOST_SPARE {
            spare.push(buffer);
        }
    }
}

impl Buffer {
    /// `extent` is that of one block at most, and may be cut short by the file's end.
    pub fn fill(
        mut self,
        extent: Range<u64>,
        read_at: impl FnOnce(&mut [u8], u64) -> io::Result<usize>,
    ) -> io::Result<Self> {
        let (start, margin) = (
            self.space.as_ptr().addr().wrapping_neg() % ALIGNMENT,
            extent.start as usize % ALIGNMENT,
        );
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
