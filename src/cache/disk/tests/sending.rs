//! Only verified bytes are sent from the page cache.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::rig::*;
use crate::cache::disk::Disk;

const BLOCK: Range<u64> = 0..256 * KIB;
const PART: Range<u64> = 5..40_000;

/// What a client would get of `span`.
fn sent(disk: &Disk, span: Range<u64>) -> Vec<u8> {
    let (socket, mut client) = UnixStream::pair().unwrap();
    let count = disk.send(id(1), &span, socket.as_fd()).unwrap_or(0);
    drop(socket);
    let mut received = Vec::new();
    assert_eq!(client.read_to_end(&mut received).unwrap(), count);
    received
}

/// A tier with one block, which has been verified. Tells whether this machine can send it.
async fn verified() -> (Rig, Disk, bool) {
    let rig = Rig::new();
    let disk = rig.open(256 * MIB).await;
    disk.put_block(id(1), 0, content(1, BLOCK));
    drain(&disk);
    // Older kernels' file times move only with the timer's tick.
    std::thread::sleep(Duration::from_millis(20));
    assert!(sent(&disk, PART).is_empty(), "it has not been read");
    disk.read_cached(id(1), &PART);
    disk.read_cached(id(1), &PART);
    assert!(sent(&disk, PART).is_empty(), "only a part has been read");
    // A stamp's minute may end in between.
    let can_send = (0..2).any(|_| disk.read_cached(id(1), &BLOCK).is_some() && !sent(&disk, PART).is_empty());
    (rig, disk, can_send)
}

#[tokio::test]
async fn a_verified_block_is_sent_up_to_its_end() {
    let (_rig, disk, can_send) = verified().await;
    for (span, expected) in [(PART, PART), (250 * KIB..MIB, 250 * KIB..BLOCK.end)] {
        let is_sent =
            |_| disk.read_cached(id(1), &BLOCK).is_some() && sent(&disk, span.clone()) == content(1, expected.clone());
        assert_eq!((0..2).any(is_sent), can_send);
    }
}

#[tokio::test]
async fn what_another_program_has_written_to_is_not_sent() {
    let (rig, disk, _) = verified().await;
    flip(&rig.files(".data")[0], 100);
    assert!(sent(&disk, PART).is_empty());
    assert_eq!(read(&disk, 1, BLOCK).await, None);
}

#[tokio::test]
async fn pages_that_may_have_come_from_the_drive_again_are_not_sent() {
    let (_rig, disk, _) = verified().await;
    let shared = &disk.drives[0].shared;
    shared.directory.load_ahead(&shared.data_file(1).unwrap(), BLOCK);
    assert!(sent(&disk, PART).is_empty());
}

#[tokio::test]
async fn a_block_that_has_left_the_page_cache_is_not_sent() {
    let (rig, disk, _) = verified().await;
    let file = File::open(&rig.files(".data")[0]).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    let was_sent = !sent(&disk, PART).is_empty();
    // tmpfs keeps its pages.
    assert!(!was_sent || rustix::fs::fstatfs(&file).unwrap().f_type == libc::TMPFS_MAGIC);
    assert!(read(&disk, 1, PART).await.unwrap() == content(1, PART));
}
