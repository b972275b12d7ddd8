//! Reads from the page cache and around it, which only Linux has.

use std::fs::File;
use std::time::Duration;

use super::rig::*;
use crate::cache::base::budget::{Budget, Use};
use crate::cache::base::span::{self, BLOCK, Span};
use crate::cache::disk::{Cursor, Disk};

/// Asks the filesystem itself which ways of reading it has: without blocking, and around the page cache.
fn abilities(path: &std::path::Path) -> (bool, bool) {
    use rustix::fs::{Mode, OFlags};
    use rustix::io::{ReadWriteFlags, preadv2};
    let file = File::open(path).unwrap();
    let nonblocking = preadv2(
        &file,
        &mut [std::io::IoSliceMut::new(&mut [0])],
        0,
        ReadWriteFlags::NOWAIT,
    );
    let direct = rustix::fs::open(path, OFlags::DIRECT, Mode::empty());
    (nonblocking != Err(rustix::io::Errno::OPNOTSUPP), direct.is_ok())
}

#[tokio::test]
async fn cached_and_direct_reads_succeed_wherever_the_filesystem_has_them() {
    let rig = Rig::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let disk = rig.open(256 * MIB).await;
    let reads = &disk.drives[0].reads;
    for (number, length) in (0..).zip([256 * KIB, 1, 256 * KIB, 4097, 256 * KIB - 1, 100 * KIB]) {
        disk.put_block(id(number), 0, content(number, 0..length));
        drain(&disk);
        let (has_cached, has_direct) = abilities(&rig.files(".data")[0]);
        let start = rng.u64(..length);
        let spans = [0..length, start..rng.u64(start..length) + 1];
        for span in &spans {
            let expected = has_cached.then(|| content(number, span.clone()).to_vec());
            assert!(reads.read_cached(id(number), span).map(|chunks| part_of(&chunks, span)) == expected);
        }
        for span in &spans {
            let run = [reads.piece(id(number), span.clone()).unwrap()];
            let staged = reads.read_direct(&run, false).await.unwrap();
            let got = staged.map(|staged| part_of(&reads.check(&run[0], &staged).unwrap(), span));
            assert!(got.ok() == has_direct.then(|| content(number, span.clone()).to_vec()));
        }
    }
}

fn block(span: &Span) -> Vec<u8> {
    content(span.start / BLOCK, span.start % BLOCK..(span.end - 1) % BLOCK + 1).to_vec()
}

async fn with_one_object(rig: &Rig, size: u64) -> Disk {
    let disk = rig.open(1024 * MIB).await;
    for span in span::blocks(0..size) {
        disk.put_block(id(1), span.start, block(&span).into());
    }
    drain(&disk);
    disk
}

fn leave_page_cache(rig: &Rig) {
    let file = File::open(&rig.files(".data")[0]).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

#[tokio::test]
async fn damage_in_a_long_read_costs_only_its_block() {
    let (rig, size) = (Rig::new(), 3 * MIB + 5);
    let disk = with_one_object(&rig, size).await;
    flip(&rig.files(".data")[0], 600 * KIB);
    leave_page_cache(&rig);
    let mut cursor = Cursor::new(id(1), size, &(5..size));
    let above = Lacking(0, Budget::new(0));
    for span in span::blocks(5..size) {
        let expected = (span.start != 512 * KIB).then(|| block(&span));
        assert!(bytes_of(disk.read(&mut cursor, span.start, &above).await, &span) == expected);
    }
    assert_eq!(rig.errors("damaged"), 1);
}

#[tokio::test]
async fn a_stalled_reader_gives_back_what_was_read_ahead_and_can_go_on() {
    let (rig, size) = (Rig::new(), 4 * MIB);
    let disk = with_one_object(&rig, size).await;
    let can_go_around = abilities(&rig.files(".data")[0]) == (true, true);
    let above = Lacking(0, Budget::new(0));
    let mut most_ahead = 0;
    tokio::time::pause();
    // The kernel may keep pages, or load one before the probe for it has returned.
    for _ in 0..5 {
        leave_page_cache(&rig);
        let mut cursor = Cursor::new(id(1), size, &(0..size));
        for span in span::blocks(0..size) {
            let read = disk.read(&mut cursor, span.start, &above).await;
            assert!(bytes_of(read, &span).unwrap() == block(&span));
            most_ahead = most_ahead.max(above.1.used(Use::Ahead));
            tokio::time::sleep(Duration::from_secs(3)).await;
            assert_eq!(above.1.used(Use::Ahead), 0);
        }
    }
    assert_eq!(most_ahead > size / 2, can_go_around);
}

#[tokio::test]
async fn small_pieces_are_not_read_ahead_beyond_a_readers_memory() {
    let (rig, above) = (Rig::new(), Lacking(0, Budget::new(0)));
    let disk = rig.open(1024 * MIB).await;
    for start in (0..512).rev().map(|number| number * 16 * KIB) {
        disk.put_block(id(1), start, content(1, 0..16 * KIB));
    }
    drain(&disk);
    leave_page_cache(&rig);
    let mut cursor = Cursor::new(id(1), 8 * MIB, &(0..8 * MIB));
    let read = disk.read(&mut cursor, 0, &above).await;
    assert!(bytes_of(read, &(0..16 * KIB)).unwrap() == content(1, 0..16 * KIB));
    assert!(above.1.used(Use::Ahead) < 12 * MIB);
}
