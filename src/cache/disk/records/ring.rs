//! foyer, open on a fixed number of regions. To change that number, or after a failed write, it is opened again.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use foyer::{
    BlockEngineConfig, DeviceBuilder, EvictionInfo, EvictionPicker, FsDeviceBuilder, HybridCache, HybridCacheBuilder,
    HybridCachePolicy, Load, PsyncIoEngineConfig,
};
use tokio::runtime::Runtime;

use super::regions::Regions;
use crate::cache::disk::breaker::CONCURRENT_READS;
use crate::cache::disk::directory::{Directory, PAGE};
use crate::cache::disk::faults::Access;

/// foyer's header, and the key and the value's length.
const HEADER: u64 = 36 + 8 + 8;
/// The size of each of foyer's two buffers. It drops what does not fit, so no batch is larger.
const BUFFER: u64 = 1 << 20;

/// What a value of `length` takes in a region.
pub fn cost(length: usize) -> u64 {
    (length as u64 + HEADER).next_multiple_of(PAGE)
}

/// A reader's handle.
#[derive(Clone)]
pub struct Store(HybridCache<u64, Bytes>);

impl Store {
    pub fn contains(&self, key: u64) -> bool {
        self.0.storage().may_contains(&key)
    }

    /// `None` for a removal. `Interrupted` if the ring was closed meanwhile.
    pub async fn load(&self, key: u64) -> io::Result<Option<Bytes>> {
        let value = match self.0.storage().load(&key).await.map_err(io_error)? {
            Load::Entry { value, .. } => value,
            Load::Piece { piece, .. } => piece.value().clone(),
            // foyer does not tell a failed checksum from a record that has just been evicted, which is rare.
            Load::Miss | Load::Throttled => {
                return Err(io::Error::new(ErrorKind::InvalidData, "it fails its checksum"));
            }
        };
        Ok(Some(value).filter(|value| !value.is_empty()))
    }
}

pub struct Ring {
    /// foyer's tasks hold each other and all its memory, and end only with their runtime. They run while the writer
    /// waits for them. It is dropped first, which waits for the threads that use the store's files.
    runtime: Runtime,
    pub store: Store,
    pub count: u32,
    region_size: u64,
    has_wrapped: Arc<AtomicBool>,
}

impl Ring {
    /// `on_progress` is called while the index is loaded.
    pub fn open(directory: &Directory, regions: &Regions, count: u32, on_progress: impl Fn()) -> io::Result<Self> {
        let used = regions.prepare(directory, count)?;
        let has_wrapped = Arc::new(AtomicBool::new(used.len() + 1 >= count as usize));
        let picker = OldestFirst {
            order: used.iter().map(|region| region.number).collect(),
            recovering: used.len(),
            has_wrapped: has_wrapped.clone(),
        };
        let device = FsDeviceBuilder::new(regions.path()).with_capacity((u64::from(count) * regions.size) as usize);
        let region_size = regions.size;
        let build = async move {
            let engine = BlockEngineConfig::new(device.build()?)
                .with_block_size(region_size as usize)
                .with_buffer_pool_size(BUFFER.min(region_size) as usize)
                .with_eviction_pickers(vec![Box::new(picker)]);
            HybridCacheBuilder::new()
                .with_policy(HybridCachePolicy::WriteOnInsertion)
                .with_flush_on_close(false)
                .memory(1)
                .with_shards(1)
                .storage()
                .with_io_engine_config(PsyncIoEngineConfig::new())
                .with_engine_config(engine)
                .build()
                .await
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .max_blocking_threads(CONCURRENT_READS as usize + 4)
            .thread_name("disk-records")
            .build()?;
        // As a task, since foyer panics on some damage.
        let mut building = runtime.spawn(build);
        let built = runtime.block_on(async {
            loop {
                on_progress();
                if let Ok(built) = tokio::time::timeout(Duration::from_secs(1), &mut building).await {
                    return built;
                }
            }
        });
        regions.restore_lengths(count, &used)?;
        let Ok(cache) = built else {
            regions.delete(directory)?;
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "the records' index cannot be read",
            ));
        };
        Ok(Self {
            runtime,
            store: Store(cache.map_err(io_error)?),
            count,
            region_size,
            has_wrapped,
        })
    }

    pub fn capacity(&self) -> u64 {
        u64::from(self.count) * self.region_size
    }

    /// Whether each new region evicts an old one.
    pub fn has_wrapped(&self) -> bool {
        self.has_wrapped.load(Relaxed)
    }

    /// The largest [`cost`] of a record.
    pub fn max_record(&self) -> u64 {
        BUFFER.min(self.region_size - PAGE)
    }

    /// The largest cost of several records that are written together. They reach into one new region at most, which
    /// keeps the regions in order.
    pub fn max_batch(&self) -> u64 {
        BUFFER.min(self.region_size / 2)
    }

    /// Returns when the records are in the files. After an error the ring must be closed: foyer would panic.
    pub fn write(&self, directory: &Directory, records: &[(u64, Bytes)]) -> io::Result<()> {
        directory.enter(Access::Write)?;
        let cache = &self.store.0;
        for (key, value) in records {
            // foyer only logs a failed write. Without its older value, the key's absence shows one.
            cache.storage().delete(key);
            cache.insert(*key, value.clone());
        }
        self.runtime.block_on(cache.storage().wait());
        if !records.iter().all(|(key, _)| self.store.contains(*key)) {
            if directory.free_bytes()? < BUFFER {
                return Err(ErrorKind::StorageFull.into());
            }
            return Err(io::Error::other("records could not be written"));
        }
        for (key, _) in records.iter().filter(|(_, value)| value.is_empty()) {
            cache.storage().delete(key);
        }
        Ok(())
    }
}

/// foyer's own first-in-first-out order is random after a restart.
#[derive(Debug)]
struct OldestFirst {
    order: VecDeque<u32>,
    /// How many regions foyer has yet to announce that are in `order` already.
    recovering: usize,
    has_wrapped: Arc<AtomicBool>,
}

impl EvictionPicker for OldestFirst {
    fn pick(&mut self, info: EvictionInfo<'_>) -> Option<u32> {
        self.has_wrapped.store(true, Relaxed);
        self.order
            .iter()
            .copied()
            .find(|region| info.evictable.contains(region))
    }

    fn on_block_evictable(&mut self, _: EvictionInfo<'_>, region: u32) {
        if self.recovering > 0 {
            self.recovering -= 1;
        } else {
            self.order.retain(|each| *each != region);
            self.order.push_back(region);
        }
    }

    fn on_block_evict(&mut self, _: EvictionInfo<'_>, region: u32) {
        self.order.retain(|each| *each != region);
    }
}

fn io_error(error: foyer::Error) -> io::Error {
    let source = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<io::Error>());
    let kind = match (error.kind(), source) {
        (foyer::ErrorKind::Join, _) => ErrorKind::Interrupted,
        (_, Some(source)) => source.kind(),
        (_, None) => ErrorKind::InvalidData,
    };
    io::Error::new(kind, error.to_string())
}
