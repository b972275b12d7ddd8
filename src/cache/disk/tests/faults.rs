//! Each fault costs hits, and no more.

use super::*;
use crate::cache::disk::reads::READ_TIMEOUT;

#[tokio::test]
async fn damage_costs_only_hits_while_running_or_not() {
    let damages: [fn(&Path); 3] = [
        |path| flip(path, path.metadata().unwrap().len() / 2),
        |path| File::options().write(true).open(path).unwrap().set_len(60).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for (damage, extension) in damages
        .iter()
        .flat_map(|damage| [(damage, ".data"), (damage, ".index")])
    {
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
            assert!(
                hits == 0.5 || !is_warm || condition == Condition::Broken,
                "{kind}: {hits}"
            );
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
    (100..300).for_each(|number| disk.write(id(number), 0, content(number, 0..256 * KIB), false));
    let (queued, first) = (disk.shared.queue.bytes(), disk.read_cached(id(100), 5..10));
    rig.injector.set(Condition::Healthy);
    assert_eq!((read, next, rig.errors("timeout")), (None, None, 1));
    assert!(queued <= queue::MAX_BYTES && rig.metrics.disk_dropped_bytes.get() >= 72 * 256 * KIB);
    assert_eq!(first.unwrap(), content(100, 5..10));
    tokio::time::sleep(Duration::from_millis(1)).await;
    assert_eq!(pass(&disk, 0..2).await, 1.0);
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
        (burst..burst + 100).for_each(|number| disk.write(id(number), 0, content(number, 0..256 * KIB), false));
        let first = pause().await;
        // The writer's delay is counted by the real clock.
        std::thread::sleep(CATCH_UP);
        let later = pause().await;
        rig.injector.set(Condition::Healthy);
        assert!(
            first > CATCH_UP / 2 && later < 2 * SHORT_PAUSE,
            "{first:?}, then {later:?}"
        );
        settle(&disk);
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
