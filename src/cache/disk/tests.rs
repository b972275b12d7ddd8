use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use parking_lot::{Condvar, Mutex};
use tempfile::TempDir;

use super::folder::Access;
use super::*;
use crate::s3::Name;

const KIB: u64 = 1024;
const MIB: u64 = 1024 * KIB;

#[derive(Clone, Copy, Default, PartialEq)]
enum Condition {
    #[default]
    Healthy,
    Full,
    ReadOnly,
    Broken,
    Hanging,
}

/// Stands before every call to the filesystem.
#[derive(Default)]
pub struct Injector {
    condition: Mutex<Condition>,
    changed: Condvar,
}

impl Injector {
    pub fn enter(&self, access: Access) -> io::Result<()> {
        let mut condition = self.condition.lock();
        self.changed.wait_while(&mut condition, |condition| *condition == Condition::Hanging);
        match (*condition, access) {
            (Condition::Full, Access::Write) => Err(ErrorKind::StorageFull.into()),
            (Condition::ReadOnly, Access::Write | Access::Delete) => Err(ErrorKind::ReadOnlyFilesystem.into()),
            (Condition::Broken, _) => Err(rustix::io::Errno::IO.into()),
            _ => Ok(()),
        }
    }

    fn set(&self, condition: Condition) {
        *self.condition.lock() = condition;
        self.changed.notify_all();
    }
}

struct Rig {
    home: TempDir,
    injector: Arc<Injector>,
    metrics: Metrics,
}

impl Rig {
    fn new() -> Self {
        Self { home: TempDir::new().unwrap(), injector: Arc::default(), metrics: Metrics::new().unwrap() }
    }

    async fn try_open(&self, capacity: u64) -> anyhow::Result<(Disk, Addresses)> {
        let mut folder = Folder::new(self.home.path());
        folder.injector = self.injector.clone();
        let hangs = *self.injector.condition.lock() == Condition::Hanging;
        let patience = if hangs { Duration::ZERO } else { Duration::from_secs(60) };
        let config = config::Disk { path: self.home.path().into(), capacity };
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
        paths.filter(|path| path.to_str().unwrap().ends_with(extension)).collect()
    }

    fn allocated(&self) -> u64 {
        self.files("").iter().filter_map(|path| path.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    fn errors(&self, kind: &str) -> u64 {
        self.metrics.disk_errors.with_label_values(&[kind]).get()
    }
}

fn id(number: u64) -> ContentId {
    ContentId { name: number, version: 1 }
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
        hits += u32::from(found.inspect(|found| assert!(*found == expected, "wrong bytes")).is_some());
        disk.write(id(number), 0, expected);
        reads += 1;
        if reads % 64 == 0 {
            settle(disk);
        }
    }
    settle(disk);
    f64::from(hits) / f64::from(reads)
}

fn stores_again(disk: &Disk, number: u64) {
    eventually("a block is stored", || {
        disk.write(id(number), 0, content(number, 0..8 * KIB));
        settle(disk);
        disk.has_name(number, None)
    });
}

fn flip(path: &Path, position: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, position).unwrap();
    file.write_all_at(&[!byte[0]], position).unwrap();
}

#[tokio::test]
async fn overlapping_blocks_are_read_back_in_any_span_and_after_a_restart() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    let mut disk = rig.open(256 * MIB).await;
    let mut written = vec![Vec::new(); 20];
    for _ in 0..200 {
        let (number, start) = (rng.usize(..20), rng.u64(..512 * KIB));
        let longest = (256 * KIB - start % (256 * KIB)).min(1 << rng.u32(..19));
        let span = start..start + rng.u64(1..=longest);
        disk.write(id(number as u64), start, content(number as u64, span.clone()));
        written[number].push(span);
    }
    for _restart in 0..2 {
        for (number, written) in (0..).zip(&written) {
            let spans = disk.spans(id(number), 0..u64::MAX);
            assert!(spans.windows(2).all(|pair| pair[0].end <= pair[1].start));
            for span in written {
                let held: u64 = disk.spans(id(number), span.clone()).iter().map(|span| span.end - span.start).sum();
                assert_eq!(held, span.end - span.start);
            }
            for span in spans {
                let start = rng.u64(span.clone());
                for part in [start..rng.u64(start..span.end) + 1, span.clone()] {
                    let expected = content(number, part.clone());
                    assert!(disk.read(id(number), part.clone(), vec![span.clone()]).await.unwrap() == expected);
                    assert!(disk.read_cached(id(number), part).is_none_or(|found| found == expected));
                }
                assert_eq!(disk.read(id(number), span.start..span.end + 1, vec![]).await, None);
            }
        }
        disk.close().await;
        disk = rig.open(256 * MIB).await;
    }
    assert_eq!(rig.errors("damaged"), 0);
}

#[tokio::test]
async fn names_are_found_and_forgotten_across_versions() {
    let rig = Rig::new();
    let disk = rig.open(MIB).await;
    let version = |version| ContentId { name: 5, version };
    for (each, offset) in [(0, 0), (9, 100), (u64::MAX, 200)] {
        disk.write(version(each), offset, content(0, 0..10));
    }
    let held = || [0, 109, 110, 200].map(|at| disk.has_name(5, Some(at)));
    assert_eq!(held(), [true, true, false, true]);
    disk.forget_name(5, Some(version(9)));
    assert_eq!(held(), [false, true, false, false]);
    disk.forget_name(5, None);
    assert!(!disk.has_name(5, None));
    disk.write(version(1), 256 * KIB - 1, content(0, 0..2));
    assert!(!disk.has_name(5, None), "a block that crosses a boundary is refused");
}

#[tokio::test]
async fn the_format_is_pinned() {
    let rig = Rig::new();
    let state =
        hex::decode(["6e6561727369646501000000", &"07".repeat(32), "090000000000000002000000622f89c85ee3"].concat())
            .unwrap();
    let scheme = Scheme { salt: [7; 32], purges: [(b"b/".to_vec(), 9)].into() };
    assert_eq!(format::encode_state(&scheme), state);
    fs::create_dir(rig.folder()).unwrap();
    fs::write(rig.folder().join("state"), state).unwrap();
    let (disk, addresses) = rig.try_open(MIB).await.unwrap();
    let id = addresses.content_id("s", &Name::parse("b/k").unwrap(), &crate::s3::Version::new("e", 16390).unwrap());
    disk.write(id, 5, vec![b'x'; 16385].into());
    disk.close().await;
    let file = |name| hex::encode(fs::read(rig.folder().join(name)).unwrap());
    assert_eq!(file("00000001.index"), "4d97f4a4d2cac87431687ae9d0d06de5b605000000000000000000000001400000c40f6bb5");
    assert_eq!(file("00000001.data"), "78".repeat(16384) + "0029926278ba6e904d");
}

#[tokio::test]
async fn a_purge_outlasts_a_restart_even_if_the_state_is_lost() {
    let (rig, names) = (Rig::new(), ["b/gone/1", "b/kept"].map(|name| Name::parse(name).unwrap()));
    let keys = |addresses: &Addresses| names.each_ref().map(|name| addresses.name_key("s", name));
    let (mut disk, mut addresses) = rig.try_open(MIB).await.unwrap();
    for (condition, is_damaged) in [(Condition::Healthy, false), (Condition::Healthy, true), (Condition::Full, false)] {
        let before = keys(&addresses);
        rig.injector.set(condition);
        addresses.purge("b/gone/").await.unwrap();
        disk.close().await;
        rig.injector.set(Condition::Healthy);
        if is_damaged {
            flip(&rig.folder().join("state"), 50);
        }
        (disk, addresses) = rig.try_open(MIB).await.unwrap();
        assert_ne!(keys(&addresses)[0], before[0]);
        assert_eq!(keys(&addresses)[1] == before[1], condition == Condition::Healthy && !is_damaged);
    }
    rig.injector.set(Condition::ReadOnly);
    assert!(addresses.purge("b/").await.is_err(), "a purge that may not last says so");
}

#[tokio::test]
async fn a_folder_has_one_owner_and_keeps_foreign_files() {
    let rig = Rig::new();
    let disk = rig.open(MIB).await;
    let foreign = ["thesis.txt", "1.data", "0000000A.index", "../00000001.data"].map(|name| rig.folder().join(name));
    foreign.iter().for_each(|path| fs::write(path, "mine").unwrap());
    let refusal = rig.try_open(MIB).await.err().unwrap().to_string();
    assert!(refusal.contains(rig.home.path().to_str().unwrap()) && refusal.contains("another process"));
    pass(&disk, 0..300).await;
    disk.close().await;
    fs::remove_file(rig.folder().join("state")).unwrap();
    assert_eq!(rig.open(MIB).await.bytes(), 0);
    assert!(foreign.iter().all(|path| fs::read(path).unwrap() == b"mine"));
    assert_eq!(rig.folder().metadata().unwrap().mode() & 0o777, 0o700);

    let file = config::Disk { path: foreign[0].clone(), capacity: MIB };
    let refusal = Disk::open(&file, Arc::new(Metrics::new().unwrap())).await.err().unwrap().to_string();
    assert!(refusal.contains("cache.disk_path") && refusal.contains("thesis.txt"));
}

#[tokio::test]
async fn the_limit_holds_and_can_be_lowered() {
    let rig = Rig::new();
    for capacity in [8 * MIB, 2 * MIB, 100 * KIB, 0] {
        let disk = rig.open(capacity).await;
        for round in 0..40 {
            assert!(rig.allocated() <= capacity.max(4 * KIB), "{} of {capacity}", rig.allocated());
            pass(&disk, (round * 40..round * 40 + 40).chain(round * 40..round * 40 + 5)).await;
        }
        assert!(capacity < MIB || rig.allocated() > capacity * 3 / 4);
        disk.close().await;
    }
}

#[tokio::test]
async fn damage_costs_only_hits_while_running_or_not() {
    let damages: [fn(&Path); 3] = [
        |path| flip(path, path.metadata().unwrap().len() / 2),
        |path| File::options().write(true).open(path).unwrap().set_len(60).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for (damage, extension) in damages.iter().flat_map(|damage| [(damage, ".data"), (damage, ".index")]) {
        for is_running in [false, true] {
            let rig = Rig::new();
            let mut disk = rig.open(8 * MIB).await;
            pass(&disk, 0..100).await;
            if !is_running {
                disk.close().await;
            }
            rig.files(extension).iter().for_each(|path| damage(path));
            if is_running {
                pass(&disk, 0..110).await;
                disk.close().await;
            }
            disk = rig.open(8 * MIB).await;
            let hits = pass(&disk, 0..110).await;
            assert!(hits < 0.91 || is_running);
            assert!(rig.errors("damaged") > 0 || extension == ".index");
            assert_eq!(pass(&disk, 0..110).await, 1.0);
        }
    }
}

#[tokio::test]
async fn good_bytes_in_the_wrong_place_are_not_served() {
    let rig = Rig::new();
    let disk = rig.open(MIB).await;
    pass(&disk, 0..2).await;
    let path = &rig.files(".data")[0];
    let mut bytes = fs::read(path).unwrap();
    bytes.rotate_left(8 * KIB as usize + 4);
    fs::write(path, bytes).unwrap();
    assert_eq!(pass(&disk, 0..2).await, 0.0);
}

#[tokio::test]
async fn a_folder_that_is_deleted_while_running_is_made_again() {
    let rig = Rig::new();
    let disk = rig.open(8 * MIB).await;
    pass(&disk, 0..100).await;
    fs::rename(rig.folder(), rig.home.path().join("moved")).unwrap();
    eventually("a new state file", || rig.folder().join("state").exists());
    stores_again(&disk, 500);
    assert!(rig.try_open(MIB).await.is_err(), "it is locked again");
    disk.close().await;
    assert_eq!(pass(&rig.open(8 * MIB).await, [500]).await, 1.0);
}

#[tokio::test]
async fn a_failing_disk_costs_only_hits_and_recovers() {
    for (condition, kind) in [(Condition::Full, "full"), (Condition::ReadOnly, "read_only"), (Condition::Broken, "io")]
    {
        for (is_warm, fails_at_start) in [(true, false), (true, true), (false, true)] {
            let rig = Rig::new();
            if is_warm {
                let disk = rig.open(8 * MIB).await;
                pass(&disk, 0..100).await;
                disk.close().await;
            }
            rig.injector.set(if fails_at_start { condition } else { Condition::Healthy });
            let disk = rig.open(8 * MIB).await;
            rig.injector.set(condition);
            let hits = pass(&disk, 0..200).await;
            assert!(hits == 0.5 || !is_warm || condition == Condition::Broken, "{kind}: {hits}");
            assert!(rig.errors(kind) > 0 && rig.metrics.disk_dropped_bytes.get() > 0);
            rig.injector.set(Condition::Healthy);
            stores_again(&disk, 500);
            disk.close().await;
            assert_eq!(pass(&rig.open(8 * MIB).await, [500]).await, 1.0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hanging_disk_holds_up_one_read_and_no_write() {
    let rig = Rig::new();
    let disk = rig.open(256 * MIB).await;
    pass(&disk, 0..2).await;
    rig.injector.set(Condition::Hanging);
    let (read, ()) = tokio::join!(disk.read(id(0), 0..10, vec![]), tokio::time::advance(READ_TIMEOUT * 2));
    let next = disk.read(id(1), 0..10, vec![]).await;
    (100..300).for_each(|number| disk.write(id(number), 0, content(number, 0..256 * KIB)));
    let (queued, first) = (disk.shared.queue.bytes(), disk.read_cached(id(100), 5..10));
    rig.injector.set(Condition::Healthy);
    assert_eq!((read, next, rig.errors("timeout")), (None, None, 1));
    assert!(queued <= queue::MAX_BYTES && rig.metrics.disk_dropped_bytes.get() >= 72 * 256 * KIB);
    assert_eq!(first.unwrap(), content(100, 5..10));
    tokio::time::sleep(Duration::from_millis(1)).await;
    assert_eq!(pass(&disk, 0..2).await, 1.0);
}

#[tokio::test]
async fn a_disk_that_hangs_at_the_start_is_used_once_it_answers() {
    let rig = Rig::new();
    rig.injector.set(Condition::Hanging);
    let disk = rig.open(MIB).await;
    rig.injector.set(Condition::Healthy);
    assert_eq!(rig.errors("timeout"), 1);
    stores_again(&disk, 1);
    disk.close().await;
    assert_eq!(pass(&rig.open(MIB).await, [1]).await, 1.0);
}

/// Holds about 1,000 of the objects of [`pass`].
const SMALL_TIER: u64 = 8 * MIB;

#[tokio::test]
async fn a_loop_over_twice_the_tier_hits_in_order_and_shuffled() {
    for shuffles in [false, true] {
        let (rig, mut objects, mut rng) = (Rig::new(), Vec::from_iter(0..2048), fastrand::Rng::with_seed(1));
        let disk = rig.open(SMALL_TIER).await;
        for epoch in 0..6 {
            if shuffles {
                rng.shuffle(&mut objects);
            }
            let ratio = pass(&disk, objects.clone()).await;
            assert!(epoch == 0 || ratio >= 0.35, "epoch {epoch}, shuffled {shuffles}: {ratio}");
        }
    }
}

#[tokio::test]
async fn a_hot_set_outlives_a_scan_even_if_it_came_to_a_full_tier() {
    // Alone, it fills segments that are promoted. Among cold blocks, it is copied out.
    for cold_between in [0, 4] {
        let rig = Rig::new();
        let disk = rig.open(SMALL_TIER).await;
        pass(&disk, 10_000..12_000).await;
        let cold = |hot| (0..cold_between).map(move |each| 50_000 + hot * 10 + each);
        pass(&disk, (0..300).flat_map(|hot| [hot; 3].into_iter().chain(cold(hot)))).await;
        pass(&disk, 20_000..24_000).await;
        let ratio = pass(&disk, 0..300).await;
        assert!(ratio > 0.85, "{cold_between} cold between: {ratio}");
    }
}

#[tokio::test]
async fn a_new_working_set_takes_over_and_what_was_just_read_is_there() {
    let rig = Rig::new();
    let disk = rig.open(SMALL_TIER).await;
    for _ in 0..4 {
        pass(&disk, 10_000..12_000).await;
    }
    pass(&disk, 30_000..30_050).await;
    assert_eq!(pass(&disk, 30_000..30_050).await, 1.0);
    for _ in 0..5 {
        pass(&disk, 0..700).await;
    }
    assert!(pass(&disk, 0..700).await > 0.95);
}

/// The data files are sparse, since a start reads only the index files.
#[tokio::test]
#[ignore = "a measurement for docs/disk.md"]
async fn start_of_a_large_tier() {
    const BLOCKS_PER_SEGMENT: u32 = 4000;
    const SEGMENTS: u32 = 320;
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    rig.open(MIB).await.close().await;
    for segment in 1..=SEGMENTS {
        let mut index = vec![b'M'];
        for block in 0..BLOCKS_PER_SEGMENT {
            let key = Key { id: id(rng.u64(..)), offset: 0 };
            Record { key, position: block * 16_388, length: 16_384 }.encode(&mut index);
        }
        fs::write(rig.folder().join(format!("{segment:08x}.index")), index).unwrap();
        File::create(rig.folder().join(format!("{segment:08x}.data"))).unwrap().set_len(4000 * 16_388).unwrap();
    }
    let resident = || {
        let families = rig.metrics.registry.gather();
        let family = families.iter().find(|family| family.name() == "process_resident_memory_bytes");
        family.map_or(0.0, |family| family.get_metric()[0].get_gauge().get_value())
    };
    let (before, began, blocks) = (resident(), std::time::Instant::now(), SEGMENTS * BLOCKS_PER_SEGMENT);
    let disk = rig.open(20 * 1024 * MIB).await;
    eventually("a whole index", || disk.shared.data_files.load().len() == SEGMENTS as usize);
    println!("{blocks} blocks in {:?}, {:.0} bytes each", began.elapsed(), (resident() - before) / f64::from(blocks));
}
