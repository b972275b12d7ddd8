//! Copies of uploads, taken as they stream by. Each takes memory only as its bytes come, and gives it back on demand.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::memory::Memory;
use crate::cache::base::budget::{Lease, Priority, Use};
use crate::cache::base::buffers;
use crate::cache::base::span::BLOCK;

#[derive(Default)]
pub struct UploadCopies(Mutex<VecDeque<Weak<UploadCopy>>>);

impl UploadCopies {
    pub fn start(&self, size: u64) -> Arc<UploadCopy> {
        let copy = Arc::new(UploadCopy {
            size,
            taken: Mutex::new(Some(Taken::default())),
        });
        let mut copies = self.0.lock();
        if copies.len() == copies.capacity() {
            copies.retain(|copy| copy.strong_count() > 0);
        }
        copies.push_back(Arc::downgrade(&copy));
        copy
    }

    /// False if there is none left.
    pub fn drop_oldest(&self) -> bool {
        let Some(oldest) = self.0.lock().pop_front() else {
            return false;
        };
        if let Some(copy) = oldest.upgrade() {
            *copy.taken.lock() = None;
        }
        true
    }
}

pub struct UploadCopy {
    pub size: u64,
    /// `None` once it has been given up.
    taken: Mutex<Option<Taken>>,
}

#[derive(Default)]
struct Taken {
    blocks: Vec<Vec<u8>>,
    length: u64,
    leases: Vec<Lease>,
}

impl UploadCopy {
    pub fn append(&self, data: &[u8], memory: &Memory) {
        let mut guard = self.taken.lock();
        if guard
            .as_mut()
            .is_some_and(|taken| taken.append(data, self.size, memory).is_none())
        {
            *guard = None;
        }
    }

    /// The blocks, if exactly the declared bytes went by.
    pub fn finish(&self) -> Option<Vec<Vec<u8>>> {
        let taken = self.taken.lock().take()?;
        (taken.length == self.size).then_some(taken.blocks)
    }
}

impl Taken {
    fn append(&mut self, mut data: &[u8], size: u64, memory: &Memory) -> Option<()> {
        if self.length + data.len() as u64 > size {
            return None;
        }
        while !data.is_empty() {
            let used = self.length % BLOCK;
            if used == 0 {
                let bytes = (size - self.length).min(BLOCK);
                self.leases.push(memory.try_lease(Priority::Prefetch, bytes)?);
                self.leases.push(memory.charge(Use::Blocks, bytes));
                self.blocks.push(buffers::with_capacity(bytes as usize));
            }
            let (piece, rest) = data.split_at(data.len().min((BLOCK - used) as usize));
            self.blocks.last_mut()?.extend_from_slice(piece);
            self.length += piece.len() as u64;
            data = rest;
        }
        Some(())
    }
}
