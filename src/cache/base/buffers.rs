//! The buffers of whole blocks, kept for the next one. A new buffer must be zeroed before the disk can be read into it,
//! which is a twelfth of a disk hit.

use parking_lot::Mutex;

use crate::cache::base::span::BLOCK;

/// 4 MiB, outside the budget. A full cache frees a block for each that it takes, so a few are enough.
const MOST_SPARE: usize = 16;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// `length` bytes of no meaning, perhaps another object's: the caller overwrites all of them.
pub fn to_overwrite(length: usize) -> Vec<u8> {
    spare(length).unwrap_or_else(|| vec![0; length])
}

pub fn with_capacity(capacity: usize) -> Vec<u8> {
    let mut buffer = spare(capacity).unwrap_or_else(|| Vec::with_capacity(capacity));
    buffer.clear();
    buffer
}

pub fn recycle(buffer: Vec<u8>) {
    if buffer.len() as u64 == BLOCK && buffer.capacity() == buffer.len() {
        let mut spare = SPARE.lock();
        if spare.len() < MOST_SPARE {
            spare.push(buffer);
        }
    }
}

fn spare(length: usize) -> Option<Vec<u8>> {
    if length as u64 == BLOCK {
        SPARE.lock().pop()
    } else {
        None
    }
}
