//! Each fault costs hits, and no more.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;

use super::rig::*;
use crate::cache::disk::breaker::READ_TIMEOUT;
use crate::cache::disk::drive::{CATCH_UP, SHORT_PAUSE};
use crate::cache::disk::injector::Condition;
use crate::cache::disk::queue;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    Flipped,
    Truncated,
    Deleted,
}

impl Damage {
    fn apply(self, path: &Path) {
        match self {
            Self::Flipped => flip(path, path.metadata().unwrap().len() / 2),
            Self::Truncated => File::options().write(true).open(path).unwrap().set_len(60).unwrap(),
            Self::Deleted => fs::remove_file(path).unwrap(),
        }
    }
}

/// Forty blocks, which are one segment.
async fn one_segment() -> (Rig, crate::cache::disk::Disk) {
    let rig = Rig::new();
    let disk = rig.open(8 * MIB).await;
    pass(&disk, 0..40).await;
    assert_eq!(rig.files(".data").len(), 1);
    (rig, disk)
}

#[tokio::test]
async fn damage_between_runs_costs_just_the_blocks_that_it_reaches() {
    // An index that ends in mid-entry is what a crash leaves, and no fault.
    for (damage, file, hits, faults) in [
        (Damage::Flipped, ".data", 39, 1),
        (Damage::Flipped, ".index", 39, 1),
        (Damage::Truncated, ".data", 0, 1),
        (Damage::Truncated, ".index", 1, 0),
        (Damage::Deleted, ".data", 0, 1),
        (Damage::Deleted, ".index", 0, 1),
    ] {
        let (rig, disk) = one_segment().await;
        disk.close().await;
        damage.apply(&rig.files(file)[0]);
        let disk = rig.open(8 * MIB).await;
        assert_eq!(pass(&disk, 0..40).await, f64::from(hits) / 40.0, "{damage:?} {file}");
        assert_eq!(rig.errors("damaged"), faults, "{damage:?} {file}");
        assert_eq!(pass(&disk, 0..40).await, 1.0);
    }
}

#[tokio::test]
async fn damage_while_running_costs_just_the_blocks_that_it_reaches() {
    // The index is in memory, so only the loss of its file is noticed.
    for (damage, file, hits, faults) in [
        (Damage::Flipped, ".data", 39, 1),
        (Damage::Flipped, ".index", 40, 0),
        (Damage::Truncated, ".data", 0, 40),
        (Damage::Truncated, ".index", 40, 0),
        (Damage::Deleted, ".data", 0, 1),
        (Damage::Deleted, ".index", 0, 1),
    ] {
        let (rig, disk) = one_segment().await;
        damage.apply(&rig.files(file)[0]);
        check(&disk);
        assert_eq!(pass(&disk, 0..40).await, f64::from(hits) / 40.0, "{damage:?} {file}");
        assert_eq!(rig.errors("damaged"), faults, "{damage:?} {file}");
        assert_eq!(pass(&disk, 0..40).await, 1.0);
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
async fn a_directory_that_is_deleted_while_running_is_made_again() {
    let rig = Rig::new();
    let disk = rig.open(8 * MIB).await;
    pass(&disk, 0..100).await;
    fs::rename(rig.directory(), rig.home.path().join("moved")).unwrap();
    eventually("a new state file", || rig.directory().join("state").exists());
    stores_again(&disk, 500);
    assert!(rig.try_open(MIB).await.is_err(), "it is locked again");
    disk.close().await;
    assert_eq!(pass(&rig.open(8 * MIB).await, [500]).await, 1.0);
}

#[tokio::test]
async fn a_failing_disk_costs_only_hits_and_recovers() {
    for (condition, kind) in [
        (Condition::Full, "full"),
        (Condition::ReadOnly, "read_only"),
        (Condition::Broken, "io"),
    ] {
        for (is_warm, fails_at_start) in [(true, false), (true, true), (false, true)] {
            let rig = Rig::new();
            if is_warm {
                let disk = rig.open(8 * MIB).await;
                pass(&disk, 0..100).await;
                disk.close().await;
            }
            rig.injector
                .set(if fails_at_start { condition } else { Condition::Healthy });
            let disk = rig.open(8 * MIB).await;
            rig.injector.set(condition);
            let hits = pass(&disk, 0..200).await;
            let is_readable = is_warm && condition != Condition::Broken;
            assert_eq!(hits, if is_readable { 0.5 } else { 0.0 }, "{kind}");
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
    let (hung, ()) = tokio::join!(read(&disk, 0, 0..10), tokio::time::advance(READ_TIMEOUT * 2));
    let next = read(&disk, 1, 0..10).await;
    (100..300).for_each(|number| disk.put_block(id(number), 0, content(number, 0..256 * KIB)));
    let queued = disk.drives[0].shared.queue.bytes();
    let first = disk.drives[0].reads.read_cached(id(100), &(5..10));
    rig.injector.set(Condition::Healthy);
    assert_eq!((hung, next, rig.errors("timeout")), (None, None, 1));
    assert!(queued <= queue::MAX_BYTES && rig.metrics.disk_dropped_bytes.get() >= 72 * 256 * KIB);
    assert_eq!(part_of(&first.unwrap(), &(5..10)), content(100, 5..10));
    tokio::time::sleep(Duration::from_millis(1)).await;
    assert_eq!(pass(&disk, 0..2).await, 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_hanging_disk_is_found_by_a_read_whose_client_has_gone() {
    let rig = Rig::new();
    let disk = rig.open(256 * MIB).await;
    pass(&disk, 0..1).await;
    rig.injector.set(Condition::Hanging);
    let is_waiting = read(&disk, 0, 0..10).now_or_never().is_none();
    tokio::time::advance(READ_TIMEOUT * 2).await;
    tokio::task::yield_now().await;
    let is_open = disk.drives[0].reads.breaker.is_open();
    rig.injector.set(Condition::Healthy);
    assert_eq!((is_waiting, is_open, rig.errors("timeout")), (true, true, 1));
}

#[tokio::test(start_paused = true)]
async fn fetches_wait_for_a_writer_that_has_just_fallen_behind() {
    let rig = Rig::new();
    let disk = rig.open(256 * MIB).await;
    let pause = async || {
        let began = tokio::time::Instant::now();
        disk.let_writer_catch_up().await;
        began.elapsed()
    };
    for burst in [0, 1000] {
        assert_eq!(pause().await, Duration::ZERO);
        rig.injector.set(Condition::Hanging);
        (burst..burst + 100).for_each(|number| disk.put_block(id(number), 0, content(number, 0..256 * KIB)));
        let first = pause().await;
        let later = pause().await;
        rig.injector.set(Condition::Healthy);
        assert!(
            first >= CATCH_UP && later < 2 * SHORT_PAUSE,
            "{first:?}, then {later:?}"
        );
        drain(&disk);
    }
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
