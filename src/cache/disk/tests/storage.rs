//! What is written is read back, in the pinned format and within the limit.

use super::*;
use crate::cache::disk::format::Record;

#[tokio::test]
async fn overlapping_blocks_are_read_back_in_any_span_and_after_a_restart() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    let mut disk = rig.open(256 * MIB).await;
    let mut written = vec![Vec::new(); 20];
    for _ in 0..200 {
        let (number, start) = (rng.usize(..20), rng.u64(..512 * KIB));
        let longest = (256 * KIB - start % (256 * KIB)).min(1 << rng.u32(..19));
        let span = start..start + rng.u64(1..=longest);
        disk.write(id(number as u64), start, content(number as u64, span.clone()), false);
        written[number].push(span);
    }
    for _restart in 0..2 {
        for (number, written) in (0..).zip(&written) {
            let spans = disk.spans(id(number), 0..u64::MAX);
            assert!(spans.windows(2).all(|pair| pair[0].end <= pair[1].start));
            for span in written {
                let held: u64 = disk
                    .spans(id(number), span.clone())
                    .iter()
                    .map(|span| span.end - span.start)
                    .sum();
                assert_eq!(held, span.end - span.start);
            }
            for span in spans {
                let start = rng.u64(span.clone());
                for part in [start..rng.u64(start..span.end) + 1, span.clone()] {
                    let expected = content(number, part.clone());
                    assert!(disk.read(id(number), part.clone(), vec![span.clone()]).await.unwrap() == expected);
                    assert!(disk.read_cold(id(number), std::slice::from_ref(&part)).await == [Some(expected.to_vec())]);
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
async fn direct_reads_succeed_wherever_the_filesystem_has_them() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    let disk = rig.open(256 * MIB).await;
    let lengths = [256 * KIB, 1, 256 * KIB, 4097, 256 * KIB - 1, 100 * KIB];
    (0..)
        .zip(lengths)
        .for_each(|(number, length)| disk.write(id(number), 0, content(number, 0..length), false));
    settle(&disk);
    let (folder, mut space) = (&disk.shared.folder, vec![0; 8192]);
    let (segment, start) = (
        *folder.segments().unwrap().first().unwrap(),
        space.as_ptr().align_offset(4096),
    );
    let has_direct_reads = folder
        .read_direct_at(segment, &mut space[start..start + 4096], 0)
        .is_ok();
    for (number, length) in (0..).zip(lengths) {
        let start = rng.u64(..length);
        for span in [0..length, start..rng.u64(start..length) + 1] {
            let read = disk.read_direct(id(number), &span, true).await.unwrap();
            assert!(read.ok() == has_direct_reads.then(|| content(number, span).to_vec()));
        }
    }
}

#[test]
fn any_span_is_extracted_from_its_extent_unless_that_is_damaged() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (key, data) = (Key { id: id(1), offset: 7 }, content(1, 0..rng.u64(1..100 * KIB)));
        let file = format::write_block(key, &data, |slices| {
            Vec::from_iter(slices.iter().flat_map(|slice| slice.to_vec()))
        });
        let (record, start) = (
            Record {
                key,
                position: 0,
                length: data.len() as u32,
            },
            rng.usize(..data.len()),
        );
        let wanted = start..rng.usize(start..data.len()) + 1;
        let extent = record.extent(&wanted);
        let mut stored = file[extent.start as usize..extent.end as usize].to_vec();
        assert!(record.extract(wanted.clone(), &stored).unwrap() == data[wanted.clone()]);
        assert_eq!(record.extract(wanted.clone(), &stored[..stored.len() - 1]), None);
        let damaged = rng.usize(..stored.len());
        stored[damaged] ^= 1;
        assert_eq!(record.extract(wanted, &stored), None);
    }
}

#[tokio::test]
async fn names_are_found_and_forgotten_across_versions() {
    let rig = Rig::new();
    let disk = rig.open(MIB).await;
    let version = |version| ContentId { name: 5, version };
    for (each, offset) in [(0, 0), (9, 100), (u64::MAX, 200)] {
        disk.write(version(each), offset, content(0, 0..10), false);
    }
    let held = || [0, 109, 110, 200].map(|at| disk.has_name(5, Some(at)));
    assert_eq!(held(), [true, true, false, true]);
    disk.forget_name(5, Some(version(9)));
    assert_eq!(held(), [false, true, false, false]);
    disk.forget_name(5, None);
    assert!(!disk.has_name(5, None));
    disk.write(version(1), 256 * KIB - 1, content(0, 0..2), false);
    assert!(!disk.has_name(5, None), "a block that crosses a boundary is refused");
}

#[tokio::test]
async fn the_format_is_pinned() {
    let rig = Rig::new();
    let state = hex::decode(
        [
            "6e6561727369646501000000",
            &"07".repeat(32),
            "090000000000000002000000622f89c85ee3",
        ]
        .concat(),
    )
    .unwrap();
    let scheme = Scheme {
        salt: [7; 32],
        purges: [(b"b/".to_vec(), 9)].into(),
    };
    assert_eq!(format::encode_state(&scheme), state);
    fs::create_dir(rig.folder()).unwrap();
    fs::write(rig.folder().join("state"), state).unwrap();
    let (disk, addresses) = rig.try_open(MIB).await.unwrap();
    let id = addresses.content_id(
        "s",
        &Name::parse("b/k").unwrap(),
        &crate::s3::Version::new("e", 16390).unwrap(),
    );
    disk.write(id, 5, vec![b'x'; 16385].into(), false);
    disk.close().await;
    let file = |name| hex::encode(fs::read(rig.folder().join(name)).unwrap());
    assert_eq!(
        file("00000001.index"),
        "4d97f4a4d2cac87431687ae9d0d06de5b605000000000000000000000001400000c40f6bb5"
    );
    assert_eq!(file("00000001.data"), "78".repeat(16384) + "0029926278ba6e904d");
}

#[tokio::test]
async fn a_purge_outlasts_a_restart_even_if_the_state_is_lost() {
    let (rig, names) = (
        Rig::new(),
        ["b/gone/1", "b/kept"].map(|name| Name::parse(name).unwrap()),
    );
    let keys = |addresses: &Addresses| names.each_ref().map(|name| addresses.name_key("s", name));
    let (mut disk, mut addresses) = rig.try_open(MIB).await.unwrap();
    for (condition, is_damaged) in [
        (Condition::Healthy, false),
        (Condition::Healthy, true),
        (Condition::Full, false),
    ] {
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
        assert_eq!(
            keys(&addresses)[1] == before[1],
            condition == Condition::Healthy && !is_damaged
        );
    }
    rig.injector.set(Condition::ReadOnly);
    assert!(
        addresses.purge("b/").await.is_err(),
        "a purge that may not last says so"
    );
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

    let file = config::Disk {
        path: foreign[0].clone(),
        capacity: MIB,
    };
    let refusal = Disk::open(&file, Arc::new(Metrics::new().unwrap()))
        .await
        .err()
        .unwrap()
        .to_string();
    assert!(refusal.contains("cache.disk_path") && refusal.contains("thesis.txt"));
}

#[tokio::test]
async fn the_limit_holds_and_can_be_lowered() {
    let rig = Rig::new();
    for capacity in [8 * MIB, 2 * MIB, 100 * KIB, 0] {
        let disk = rig.open(capacity).await;
        for round in 0..40 {
            assert!(
                rig.allocated() <= capacity.max(4 * KIB),
                "{} of {capacity}",
                rig.allocated()
            );
            pass(&disk, (round * 40..round * 40 + 40).chain(round * 40..round * 40 + 5)).await;
        }
        assert!(capacity < MIB || rig.allocated() > capacity * 3 / 4);
        disk.close().await;
    }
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
            let key = Key {
                id: id(rng.u64(..)),
                offset: 0,
            };
            Record {
                key,
                position: block * 16_388,
                length: 16_384,
            }
            .encode(&mut index);
        }
        fs::write(rig.folder().join(format!("{segment:08x}.index")), index).unwrap();
        File::create(rig.folder().join(format!("{segment:08x}.data")))
            .unwrap()
            .set_len(4000 * 16_388)
            .unwrap();
    }
    let resident = || {
        let families = rig.metrics.registry.gather();
        let family = families
            .iter()
            .find(|family| family.name() == "process_resident_memory_bytes");
        family.map_or(0.0, |family| family.get_metric()[0].get_gauge().get_value())
    };
    let (before, began, blocks) = (resident(), std::time::Instant::now(), SEGMENTS * BLOCKS_PER_SEGMENT);
    let disk = rig.open(20 * 1024 * MIB).await;
    eventually("a whole index", || {
        disk.shared.data_files.load().len() == SEGMENTS as usize
    });
    println!(
        "{blocks} blocks in {:?}, {:.0} bytes each",
        began.elapsed(),
        (resident() - before) / f64::from(blocks)
    );
}
