//! Hands a fill's blocks to the disk in batches, and no faster than the disk takes them.
//!
//! Several fills run in parallel. If each gave the disk one block at a time, their blocks would alternate in the log,
//! and reading an object back would take one disk read for each block. So a fill collects blocks, and writes them
//! together. A block may wait here only while it is safe from eviction, which lasts until its first reader comes.

use std::sync::Arc;

use super::pinned::PinnedVersion;
use super::records;
use super::tuning::WRITTEN_TOGETHER;
use crate::cache::blocks::block::Block;

pub struct WriteBatch {
    object: PinnedVersion,
    blocks: Vec<Arc<Block>>,
}

impl WriteBatch {
    pub fn new(object: PinnedVersion) -> Self {
        Self {
            object,
            blocks: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Takes a block that readers cannot see yet. With `write_now`, or if a block is no longer safe from eviction, the
    /// whole batch goes into the disk's queue at once.
    pub fn add(&mut self, block: &Arc<Block>, write_now: bool) {
        let tiers = self.object.tiers();
        let Some(disk) = &tiers.disk else { return };
        let is_wanted = !block.is_copy || disk.has_room_for_copies();
        // The only block of a small object goes into the name's record, and not into the log.
        if is_wanted && !records::store(&self.object.handle, self.object.blocks(), Some(block)) {
            self.blocks.push(block.clone());
        }
        if write_now || !self.blocks.iter().all(|block| block.awaits_reader()) {
            for block in self.blocks.drain(..) {
                tiers.persist(self.object.blocks(), &block);
            }
        }
    }

    /// Called between two blocks, so that a slow disk delays the download and never a block that has arrived.
    pub async fn pace(&mut self, blocks_left: usize) {
        if blocks_left == 0 {
            return;
        }
        if self.is_empty() {
            self.let_writer_catch_up().await;
        } else if self.blocks.len() == WRITTEN_TOGETHER || blocks_left == 1 {
            // The last block is written without a pause, so the blocks in front of it are written now, with pauses.
            self.flush().await;
        }
    }

    /// Writes the batch, pausing whenever the disk's queue is nearly full.
    pub async fn flush(&mut self) {
        for block in std::mem::take(&mut self.blocks) {
            self.object.tiers().persist(self.object.blocks(), &block);
            self.let_writer_catch_up().await;
        }
    }

    async fn let_writer_catch_up(&self) {
        if let Some(disk) = &self.object.tiers().disk {
            disk.let_writer_catch_up().await;
        }
    }
}
