//! What is written is read back, in the pinned format and within the limit.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use super::rig::*;
use crate::cache::base::address::{Addresses, ContentId, Scheme};
use crate::cache::disk::Disk;
use crate::cache::disk::directory::Directory;
use crate::cache::disk::format::{self, Key, Location};
use crate::cache::disk::injector::Condition;
use crate::cache::disk::tier::ATTACH_TIMEOUT;
use crate::s3::Name;

#[tokio::test]
async fn overlapping_blocks_are_read_back_in_any_span_and_after_a_restart() {
    let rig = Rig::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut disk = rig.open(256 * MIB).await;
    let mut written = vec![Vec::new(); 20];
    for _ in 0..200 {
        let number = rng.usize(..20);
        let start = rng.u64(..512 * KIB);
        let longest = (256 * KIB - start % (256 * KIB)).min(1 << rng.u32(..19));
        let span = start..start + rng.u64(1..=longest);
        disk.put_block(id(number as u64), start, content(number as u64, span.clone()));
        written[number].push(span);
    }
    for _restart in 0..2 {
        let reads = &disk.drives[0].reads;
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
                    if let Some(piece) = reads.piece(id(number), part.clone()) {
                        assert!(part_of(&reads.read(&piece, Vec::new()).await.unwrap(), &part) == expected);
                    }
                    assert!(read(&disk, number, part).await.unwrap() == expected);
                }
                assert!(reads.piece(id(number), span.start..span.end + 1).is_none());
            }
        }
        disk.close().await;
        disk = rig.open(256 * MIB).await;
    }
    assert_eq!(rig.errors("damaged"), 0);
}

#[test]
fn any_span_is_read_from_its_extent_unless_that_is_damaged() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let key = Key { id: id(1), offset: 7 };
        let data = content(1, 0..rng.u64(1..100 * KIB));
        let file = format::write_block(key, &data, |slices| {
            Vec::from_iter(slices.iter().flat_map(|slice| slice.to_vec()))
        });
        let location = Location {
            key,
            position: 0,
            length: data.len() as u32,
            origin: None,
        };
        let start = rng.usize(..data.len());
        let wanted = start..rng.usize(start..data.len()) + 1;
        let extent = location.extent(&wanted);
        let mut stored = file[extent.start as usize..extent.end as usize].to_vec();
        let read = |stored: &[u8]| {
            let read = location.read(wanted.clone(), |slices, _| (&stored[..]).read_vectored(slices));
            let span = key.offset + wanted.start as u64..key.offset + wanted.end as u64;
            read.ok().map(|chunks| part_of(&chunks, &span))
        };
        assert!(read(&stored).unwrap() == data[wanted.clone()]);
        assert_eq!(read(&stored[..stored.len() - 1]), None);
        let damaged = rng.usize(..stored.len());
        stored[damaged] ^= 1;
        assert_eq!(read(&stored), None);
    }
}

#[tokio::test]
async fn names_are_found_and_forgotten_across_versions() {
    let rig = Rig::new();
    let disk = rig.open(MIB).await;
    let version = |version| ContentId { name: 5, version };
    for (each, offset) in [(0, 0), (9, 100), (u64::MAX, 200)] {
        disk.put_block(version(each), offset, content(0, 0..10));
    }
    let held = || [0, 109, 110, 200].map(|at| disk.has_name(5, Some(at)));
    assert_eq!(held(), [true, true, false, true]);
    disk.forget_name(5, Some(version(9)));
    assert_eq!(held(), [false, true, false, false]);
    disk.forget_name(5, None);
    assert!(!disk.has_name(5, None));
    disk.put_block(version(1), 256 * KIB - 1, content(0, 0..2));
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
    fs::create_dir(rig.directory()).unwrap();
    fs::write(rig.directory().join("state"), state).unwrap();
    let (disk, addresses) = rig.try_open(MIB).await.unwrap();
    let id = addresses.content_id(
        "s",
        &Name::parse("b/k").unwrap(),
        &crate::s3::Version::new("e", 16390).unwrap(),
    );
    disk.put_block(id, 5, vec![b'x'; 16385].into());
    disk.close().await;
    let file = |name| hex::encode(fs::read(rig.directory().join(name)).unwrap());
    assert_eq!(
        file("00000001.index"),
        "4d97f4a4d2cac87431687ae9d0d06de5b605000000000000000000000001400000c40f6bb5"
    );
    assert_eq!(file("00000001.data"), "78".repeat(16384) + "0029926278ba6e904d");
}

#[tokio::test]
async fn a_purge_outlasts_a_restart_even_if_the_state_is_lost() {
    let rig = Rig::new();
    let names = ["b/gone/1", "b/kept"].map(|name| Name::parse(name).unwrap());
    let keys = |addresses: &Addresses| names.each_ref().map(|name| addresses.name_key("s", name));
    let (mut disk, mut addresses) = rig.try_open(MIB).await.unwrap();
    for (condition, is_damaged) in [
        (Condition::Healthy, false),
        (Condition::Healthy, true),
        (Condition::Full, false),
    ] {
        let before = keys(&addresses);
        rig.injector.set(condition);
        addresses.purge("b/gone/");
        disk.save().await.unwrap();
        disk.close().await;
        rig.injector.set(Condition::Healthy);
        if is_damaged {
            flip(&rig.directory().join("state"), 50);
        }
        (disk, addresses) = rig.try_open(MIB).await.unwrap();
        assert_ne!(keys(&addresses)[0], before[0]);
        assert_eq!(
            keys(&addresses)[1] == before[1],
            condition == Condition::Healthy && !is_damaged
        );
    }
    rig.injector.set(Condition::ReadOnly);
    addresses.purge("b/");
    assert!(disk.save().await.is_err(), "a purge that may not last says so");
}

#[tokio::test]
async fn a_directory_has_one_owner_and_keeps_foreign_files() {
    let rig = Rig::new();
    let disk = rig.open(MIB).await;
    let foreign = ["thesis.txt", "1.data", "0000000A.index", "../00000001.data"].map(|name| rig.directory().join(name));
    foreign.iter().for_each(|path| fs::write(path, "mine").unwrap());
    let refusal = rig.try_open(MIB).await.err().unwrap().to_string();
    assert!(refusal.contains(rig.home.path().to_str().unwrap()) && refusal.contains("another process"));
    pass(&disk, 0..300).await;
    disk.close().await;
    fs::remove_file(rig.directory().join("state")).unwrap();
    assert_eq!(rig.open(MIB).await.bytes(), 0);
    assert!(foreign.iter().all(|path| fs::read(path).unwrap() == b"mine"));
    assert_eq!(rig.directory().metadata().unwrap().mode() & 0o777, 0o700);

    let config = crate::config::Disk {
        paths: foreign[..1].to_vec(),
        capacity: MIB,
        for_small_objects: None,
    };
    let opened = Disk::open_with(&config, Directory::new, &rig.metrics, ATTACH_TIMEOUT).await;
    let refusal = opened.err().unwrap().to_string();
    assert!(refusal.contains("cache.disk_path") && refusal.contains("thesis.txt"));
}

#[tokio::test]
async fn the_limit_holds_and_can_be_lowered() {
    let rig = Rig::new();
    for capacity in [8 * MIB, 2 * MIB, 100 * KIB, 0] {
        let disk = rig.open(capacity).await;
        for round in 0..40 {
            assert!(
                rig.allocated("") <= capacity.max(4 * KIB),
                "{} of {capacity}",
                rig.allocated("")
            );
            pass(&disk, (round * 40..round * 40 + 40).chain(round * 40..round * 40 + 5)).await;
        }
        assert!(capacity < MIB || rig.allocated("") > capacity * 3 / 4);
        disk.close().await;
    }
}

/// The data files are sparse, since a start reads only the index files.
#[tokio::test]
#[ignore = "a slow measurement, to be run by hand"]
async fn start_of_a_large_tier() {
    const BLOCKS_PER_SEGMENT: u32 = 4000;
    const SEGMENTS: u32 = 320;
    let rig = Rig::new();
    let mut rng = fastrand::Rng::with_seed(1);
    rig.open(MIB).await.close().await;
    for segment in 1..=SEGMENTS {
        let mut index = vec![b'M'];
        for block in 0..BLOCKS_PER_SEGMENT {
            let key = Key {
                id: id(rng.u64(..)),
                offset: 0,
            };
            Location {
                key,
                position: block * 16_388,
                length: 16_384,
                origin: None,
            }
            .encode(&mut index);
        }
        fs::write(rig.directory().join(format!("{segment:08x}.index")), index).unwrap();
        File::create(rig.directory().join(format!("{segment:08x}.data")))
            .unwrap()
            .set_len(4000 * 16_388)
            .unwrap();
    }
    let resident = || rig.resident_memory();
    let before = resident();
    let began = std::time::Instant::now();
    let blocks = SEGMENTS * BLOCKS_PER_SEGMENT;
    let disk = rig.open(20 * 1024 * MIB).await;
    eventually("a whole index", || {
        disk.drives[0].shared.data_files.load().len() == SEGMENTS as usize
    });
    println!(
        "{blocks} blocks in {:?}, {:.0} bytes each",
        began.elapsed(),
        (resident() - before) / f64::from(blocks)
    );
}
