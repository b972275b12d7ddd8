//! The rig that the disk tier's tests share.

mod eviction;
mod faults;
mod injector;
mod storage;

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use self::injector::Condition;
pub use self::injector::Injector;
use super::*;
use crate::s3::Name;

const KIB: u64 = 1024;
const MIB: u64 = 1024 * KIB;

struct Rig {
    home: TempDir,
    injector: Arc<Injector>,
    metrics: Metrics,
}

impl Rig {
    fn new() -> Self {
        Self {
            home: TempDir::new().unwrap(),
            injector: Arc::default(),
            metrics: Metrics::new().unwrap(),
        }
    }

    async fn try_open(&self, capacity: u64) -> anyhow::Result<(Disk, Addresses)> {
        let mut folder = Folder::new(self.home.path());
        folder.injector = self.injector.clone();
        let patience = if self.injector.hangs() {
            Duration::ZERO
        } else {
            Duration::from_secs(60)
        };
        let config = config::Disk {
            path: self.home.path().into(),
            capacity,
        };
        Disk::open_folder(folder, &config, &self.metrics, patience).await
    }

    async fn open(&self, capacity: u64) -> Disk {
        self.try_open(capacity).await.unwrap().0
    }

    fn folder(&self) -> PathBuf {
        self.home.path().join("nearside-cache")
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.folder()).unwrap().map(|entry| entry.unwrap().path());
        paths
            .filter(|path| path.to_str().unwrap().ends_with(extension))
            .collect()
    }

    fn allocated(&self) -> u64 {
        self.files("")
            .iter()
            .filter_map(|path| path.metadata().ok())
            .map(|file| file.blocks() * 512)
            .sum()
    }

    fn errors(&self, kind: &str) -> u64 {
        self.metrics.disk_errors.with_label_values(&[kind]).get()
    }
}

fn id(number: u64) -> ContentId {
    ContentId {
        name: number,
        version: 1,
    }
}

/// A span of the object `number`.
fn content(number: u64, span: Range<u64>) -> Bytes {
    static NOISE: OnceLock<Bytes> = OnceLock::new();
    let noise = NOISE.get_or_init(|| {
        let mut noise = vec![0; MIB as usize];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise.into()
    });
    noise.slice((number + span.start) as usize..(number + span.end) as usize)
}

/// The writer is a real thread: this waits for an outcome, however long a busy machine takes.
fn eventually(what: &str, mut is_done: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !is_done() {
        assert!(began.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_micros(100));
    }
}

fn settle(disk: &Disk) {
    eventually("an empty queue", || disk.shared.queue.bytes() == 0);
}

/// Reads whole objects of 8 KiB as the cache would, and gives the share of hits.
async fn pass(disk: &Disk, objects: impl IntoIterator<Item = u64>) -> f64 {
    let (mut hits, mut reads) = (0, 0);
    for number in objects {
        let expected = content(number, 0..8 * KIB);
        let found = match disk.read_cached(id(number), 0..8 * KIB) {
            None => disk.read(id(number), 0..8 * KIB, vec![]).await,
            found => found,
        };
        hits += u32::from(
            found
                .inspect(|found| assert!(*found == expected, "wrong bytes"))
                .is_some(),
        );
        disk.write(id(number), 0, expected, false);
        reads += 1;
        // The writer moves the policy's clock, so its lag would change what is evicted.
        settle(disk);
    }
    f64::from(hits) / f64::from(reads)
}

fn stores_again(disk: &Disk, number: u64) {
    eventually("a block is stored", || {
        disk.write(id(number), 0, content(number, 0..8 * KIB), false);
        settle(disk);
        disk.has_name(number, None)
    });
}

fn flip(path: &Path, position: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, position).unwrap();
    file.write_all_at(&[!byte[0]], position).unwrap();
}
