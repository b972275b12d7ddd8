//! Records: what is put is read back, what is removed stays so, and faults cost only hits.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;

use super::rig::*;
use crate::cache::disk::Disk;
use crate::cache::disk::breaker::READ_TIMEOUT;
use crate::cache::disk::injector::Condition;

pub const REGION_FILES: &str = "foyer";
/// Its share for records holds about 2,000 of those of [`value`].
pub const TIER: u64 = 32 * MIB;

/// One page on the disk.
pub fn value(key: u64) -> Bytes {
    content(key, 0..1300)
}

pub fn put_all(disk: &Disk, keys: impl IntoIterator<Item = u64>) {
    for key in keys {
        disk.put_record(key, value(key));
    }
    drain(disk);
}

pub async fn count_readable(disk: &Disk, keys: impl IntoIterator<Item = u64>) -> usize {
    let mut count = 0;
    for key in keys {
        if let Some(found) = disk.record(key).await {
            assert!(found == value(key), "wrong bytes");
            count += 1;
        }
    }
    count
}

#[tokio::test]
async fn a_burst_is_kept_whole_past_a_restart_in_a_private_folder() {
    let rig = Rig::new();
    let disk = rig.open(1024 * MIB).await;
    let sized = |key: u64| {
        content(
            key,
            0..if key.is_multiple_of(100) {
                80 * KIB
            } else {
                300 + key * 3
            },
        )
    };
    rig.injector.set(Condition::Hanging);
    for key in 0..4000 {
        disk.put_record(key, sized(key));
    }
    assert!(disk.has_record(7) && !disk.has_record(4000));
    assert_eq!(disk.record(7).await, Some(sized(7)));
    rig.injector.set(Condition::Healthy);
    drain(&disk);
    disk.put_record(4000, sized(4000));
    disk.close().await;
    let disk = rig.open(1024 * MIB).await;
    for key in 0..=4000 {
        assert!(
            disk.has_record(key) && disk.record(key).await == Some(sized(key)),
            "{key}"
        );
    }
    assert_eq!(rig.metrics.disk_dropped_bytes.get(), 0);
    assert!(rig.allocated("") < 48 * MIB && disk.bytes().abs_diff(rig.allocated("")) < MIB);
    let folder = rig.files(REGION_FILES)[0].parent().unwrap().metadata().unwrap();
    assert_eq!(folder.mode() & 0o077, 0);
}

/// In a share that is filled many times over, with restarts, crashes, other sizes and a disk that is sometimes full.
#[tokio::test]
async fn a_replaced_or_removed_value_never_comes_back() {
    let mut rig = Rig::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut capacity = 4 * MIB;
    let mut disk = rig.open(capacity).await;
    let mut latest = HashMap::new();
    let mut hits = 0;
    for step in 0..6000 {
        let key = rng.u64(..150);
        match rng.u32(..200) {
            0..70 => {
                let value = content(step, 0..rng.u64(1..9000));
                latest.insert(key, value.clone());
                disk.put_record(key, value);
                // Blocks earn new records their admission.
                disk.drives[0].shared.records.count_block_written(256 * KIB);
            }
            70..90 => {
                latest.remove(&key);
                disk.remove_record(key);
                assert!(!disk.has_record(key));
            }
            90..110 => drain(&disk),
            110 => {
                rig.injector.set(Condition::Full);
                disk.remove_record(key);
                latest.remove(&key);
                drain(&disk);
                rig.injector.set(Condition::Healthy);
                check(&disk);
                check(&disk);
            }
            111 => {
                disk.close().await;
                capacity = rng.u64(3 * MIB..5 * MIB);
                disk = rig.open(capacity).await;
            }
            112 => {
                drain(&disk);
                let copy = rig.after_a_crash();
                disk.close().await;
                rig = copy;
                disk = rig.open(capacity).await;
            }
            _ => {
                let found = disk.record(key).await;
                assert!(found.is_none() || found.as_ref() == latest.get(&key), "step {step}");
                hits += u32::from(found.is_some());
            }
        }
    }
    assert!(hits > 600, "{hits}");
}

#[tokio::test]
async fn a_removal_that_a_full_disk_cannot_take_holds_after_a_restart() {
    let rig = Rig::new();
    let disk = rig.open(TIER).await;
    put_all(&disk, 0..1000);
    rig.injector.set(Condition::Full);
    disk.put_record(1, value(5000));
    disk.remove_record(2);
    drain(&disk);
    assert_eq!(count_readable(&disk, 0..4).await, 2);
    assert!(rig.errors("full") > 0 && rig.metrics.disk_dropped_bytes.get() == 1300);
    disk.close().await;
    rig.injector.set(Condition::Healthy);
    assert_eq!(count_readable(&rig.open(TIER).await, [1, 2]).await, 0);
}

#[tokio::test]
async fn damage_costs_only_hits_and_foreign_files_stay() {
    let damages: [fn(&std::path::Path); 4] = [
        |path| flip(path, 5000),
        |path| flip(path, 20),
        |path| {
            fs::File::options()
                .write(true)
                .open(path)
                .unwrap()
                .set_len(9000)
                .unwrap()
        },
        |path| fs::remove_file(path).unwrap(),
    ];
    // The first region has 126 records. A file that is lost or cut short while running takes all.
    for (damage, [between_runs, while_running]) in damages.into_iter().zip([[199, 199], [74, 200], [75, 0], [74, 0]]) {
        for (is_running, expected) in [(false, between_runs), (true, while_running)] {
            let rig = Rig::new();
            let mut disk = rig.open(TIER).await;
            put_all(&disk, 0..200);
            let first = rig.files(REGION_FILES).remove(0);
            let foreign = ["thesis.txt", "foyer-storage-direct-fs-7"].map(|name| first.with_file_name(name));
            for path in &foreign {
                fs::write(path, "mine").unwrap();
            }
            if is_running {
                damage(&first);
                check(&disk);
            } else {
                disk.close().await;
                damage(&first);
                disk = rig.open(TIER).await;
            }
            assert_eq!(count_readable(&disk, 0..200).await, expected, "running: {is_running}");
            put_all(&disk, 0..200);
            assert_eq!(count_readable(&disk, 0..200).await, 200);
            disk.close().await;
            fs::remove_file(rig.directory().join("state")).unwrap();
            assert_eq!(rig.open(TIER).await.bytes(), 0);
            assert!(foreign.iter().all(|path| fs::read(path).unwrap() == b"mine"));
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn reads_that_meet_evictions_and_replacements_are_no_faults() {
    let rig = Rig::new();
    let disk = rig.open(MIB).await;
    let write = || {
        for step in 0..3000 {
            disk.drives[0].shared.records.count_block_written(256 * KIB);
            put_all(&disk, [step % 10, 10 + step % 90]);
        }
    };
    let mut hits = 0;
    std::thread::scope(|scope| {
        let writer = scope.spawn(write);
        while !writer.is_finished() {
            let reading = count_readable(&disk, 0..100);
            hits += tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(reading));
        }
    });
    assert!(hits > 0);
    assert_eq!(rig.errors("damaged") + rig.errors("io"), 0);
}

#[tokio::test]
async fn a_failing_disk_costs_only_hits_and_recovers() {
    for (condition, kind, readable) in [
        (Condition::Full, "full", 1000),
        (Condition::ReadOnly, "read_only", 1000),
        (Condition::Broken, "io", 0),
    ] {
        let rig = Rig::new();
        let disk = rig.open(TIER).await;
        put_all(&disk, 0..1000);
        rig.injector.set(condition);
        put_all(&disk, 1000..1010);
        assert_eq!(count_readable(&disk, 0..1010).await, readable, "{kind}");
        assert!(rig.errors(kind) > 0 && rig.metrics.disk_dropped_bytes.get() == 13_000);
        rig.injector.set(Condition::Healthy);
        check(&disk);
        put_all(&disk, 2000..2010);
        disk.close().await;
        assert_eq!(count_readable(&rig.open(TIER).await, 2000..2010).await, 10, "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hanging_disk_holds_up_one_read_and_no_change() {
    let rig = Rig::new();
    let disk = rig.open(256 * MIB).await;
    put_all(&disk, 0..3);
    rig.injector.set(Condition::Hanging);
    let (hung, ()) = tokio::join!(disk.record(0), tokio::time::advance(READ_TIMEOUT * 2));
    let next = disk.record(1).await;
    for key in 100..600 {
        disk.put_record(key, content(key, 0..80 * KIB));
    }
    disk.put_record(2, content(5, 0..80 * KIB));
    rig.injector.set(Condition::Healthy);
    assert_eq!((hung, next, rig.errors("timeout")), (None, None, 1));
    assert!(rig.metrics.disk_dropped_bytes.get() >= 90 * 80 * KIB);
    tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    assert_eq!(
        disk.record(2).await,
        None,
        "a value that is dropped still replaces the older"
    );
}

#[tokio::test]
#[ignore = "a slow measurement, to be run by hand"]
async fn a_million_records() {
    const COUNT: u64 = 1_000_000;
    let rig = Rig::new();
    let before = rig.resident_memory();
    let disk = rig.open(20 * 1024 * MIB).await;
    for key in 0..COUNT {
        disk.put_record(key, value(key % 1000));
        if key % 10_000 == 0 {
            drain(&disk);
        }
    }
    drain(&disk);
    let each = (rig.resident_memory() - before) / COUNT as f64;
    println!(
        "{} MiB on disk, {each:.0} bytes of memory each",
        rig.allocated("") / MIB
    );
    disk.close().await;
    let began = std::time::Instant::now();
    let disk = rig.open(20 * 1024 * MIB).await;
    println!("opened again in {:?}", began.elapsed());
    assert!((0..COUNT).all(|key| disk.has_record(key)));
}
