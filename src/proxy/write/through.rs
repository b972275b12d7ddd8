//! A copy of an upload, taken as it streams by, so that what was just written need not be downloaded.

use std::sync::Arc;

use http_body_util::BodyExt;
use parking_lot::Mutex;

use crate::cache::span::BLOCK;
use crate::cache::{Lease, Terms};
use crate::config::Config;
use crate::proxy::Proxy;
use crate::s3::{self, Body, Operation, Request};

/// The copy is in memory until the upstream names its ETag.
const LARGEST: u64 = 128 << 20;
/// What the disk tier's queue takes at once.
const LARGEST_FOR_DISK: u64 = 24 << 20;

/// The largest upload to keep: an eighth of a tier, which is its window for what is new.
pub fn limit(config: &Config) -> u64 {
    let disk = config
        .cache
        .disk
        .as_ref()
        .map_or(0, |disk| (disk.capacity / 8).min(LARGEST_FOR_DISK));
    if config.prefetch.enabled {
        (config.cache.memory / 8).min(LARGEST).max(disk)
    } else {
        0
    }
}

pub struct Copy {
    size: u64,
    blocks: Arc<Mutex<Blocks>>,
    _room: [Lease; 2],
}

struct Blocks {
    filled: Vec<Vec<u8>>,
    /// Negative once more came than was declared.
    expected: i64,
}

impl Blocks {
    fn append(&mut self, mut data: &[u8]) {
        while !data.is_empty() && self.expected > 0 {
            if self.filled.last().is_none_or(|block| block.len() as u64 == BLOCK) {
                self.filled
                    .push(Vec::with_capacity(self.expected.unsigned_abs().min(BLOCK) as usize));
            }
            let Some(block) = self.filled.last_mut() else { return };
            let (taken, rest) = data.split_at(data.len().min(BLOCK as usize - block.len()));
            block.extend_from_slice(taken);
            (data, self.expected) = (rest, self.expected - taken.len() as i64);
        }
        self.expected -= data.len() as i64;
    }
}

impl Copy {
    /// The size and the blocks, if exactly the declared bytes went by.
    pub fn into_blocks(self) -> Option<(u64, Vec<Vec<u8>>)> {
        let mut blocks = self.blocks.lock();
        (blocks.expected == 0).then(|| (self.size, std::mem::take(&mut blocks.filled)))
    }
}

impl Proxy {
    /// Starts a copy of `request`'s body, if it is one to keep and there is room to spare.
    pub(in crate::proxy) fn copy_upload(&self, request: &mut Request) -> Option<Copy> {
        let size = request
            .payload
            .length
            .filter(|size| (1..=self.write_through).contains(size))?;
        let is_plain = request.operation == Operation::PutObject
            && request.unfamiliar_parameter().is_none()
            && !request
                .headers
                .contains_key("x-amz-server-side-encryption-customer-algorithm")
            && !request
                .headers
                .contains_key("x-amz-server-side-encryption-customer-key")
            && !request.headers.contains_key("x-amz-write-offset-bytes")
            && s3::may_store(&request.headers);
        let origin = &self.routes.find(&request.name).ok().filter(|_| is_plain)?.origin;
        let handle = self.cache.handle(origin, &request.name, Terms::default());
        let room = handle.limits().0.cache.then(|| handle.spare(size))??;

        let blocks = Arc::new(Mutex::new(Blocks {
            filled: Vec::new(),
            expected: size.cast_signed(),
        }));
        let sink = blocks.clone();
        request.payload.body = Body::new(std::mem::take(&mut request.payload.body).inspect_frame(move |frame| {
            frame.data_ref().inspect(|data| sink.lock().append(data));
        }));
        Some(Copy {
            size,
            blocks,
            _room: room,
        })
    }
}
