//! Sending a block from the page cache with `sendfile`, which takes a third of the CPU of reading and writing it.
//!
//! No checksum is checked on that way, and a page that is missing would make the runtime's thread wait for the drive.
//! So a block is sent only while all of its pages are there, and are those that a read has verified. That read leaves a
//! *stamp*, which changes when anyone writes to the file, when we have any of it loaded from the drive, and each minute.
//!
//! The one `unsafe` call is `cachestat` (Linux 6.5), which has no safe wrapper. Without it, every block is read.

use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::num::NonZeroU32;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Instant;

/// Bounds how long pages could pass for verified that another program had loaded anew.
const STAMP_SECONDS: u64 = 60;

pub struct PageCache {
    /// How often pages of a file may have been loaded, by its descriptor. Files that share a counter lose only speed.
    loads: [AtomicU32; 256],
    /// The filesystem has read without waiting, so it is local, and `fstat` does not wait either.
    is_local: AtomicBool,
    is_refused: AtomicBool,
    opened: Instant,
}

impl PageCache {
    pub fn new() -> Self {
        Self {
            loads: std::array::from_fn(|_| AtomicU32::new(0)),
            is_local: AtomicBool::new(false),
            is_refused: AtomicBool::new(false),
            opened: Instant::now(),
        }
    }

    pub fn note_load(&self, file: &File) {
        self.loads_of(file).fetch_add(1, SeqCst);
    }

    pub fn note_read_without_waiting(&self) {
        if !self.is_local.load(Relaxed) {
            self.is_local.store(true, Relaxed);
        }
    }

    /// To be taken before the read that verifies a block. `None` if blocks cannot be sent.
    pub fn stamp(&self, file: &File) -> Option<NonZeroU32> {
        if !self.is_local.load(Relaxed) || self.is_refused.load(Relaxed) {
            return None;
        }
        let status = file.metadata().ok()?;
        // Each file's minute ends at another time.
        let minute = self.opened.elapsed().as_secs().wrapping_add(status.ino()) / STAMP_SECONDS;
        let loads = self.loads_of(file).load(SeqCst);
        let facts = (status.ctime(), status.ctime_nsec(), status.len(), loads, minute);
        NonZeroU32::new(foldhash::quality::FixedState::default().hash_one(facts) as u32)
    }

    /// `None` if `extent` has to be read instead.
    pub fn send(
        &self,
        file: &File,
        extent: Range<u64>,
        verified: NonZeroU32,
        socket: BorrowedFd<'_>,
    ) -> Option<io::Result<usize>> {
        if self.stamp(file)? != verified {
            return None;
        }
        let sent = send_if_cached(file, extent, socket).transpose()?;
        if sent
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::Unsupported)
        {
            self.is_refused.store(true, Relaxed);
        }
        Some(sent)
    }

    fn loads_of(&self, file: &File) -> &AtomicU32 {
        &self.loads[file.as_raw_fd() as usize % self.loads.len()]
    }
}

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
fn send_if_cached(file: &File, extent: Range<u64>, socket: BorrowedFd<'_>) -> io::Result<Option<usize>> {
    use rustix::io::Errno;

    const CACHESTAT: libc::c_long = 451;
    let length = extent.end - extent.start;
    let range: [u64; 2] = [extent.start, length];
    let mut counts = [0_u64; 5];
    // SAFETY: the kernel reads two numbers from `range` and writes five to `counts`, and keeps neither address.
    #[allow(unsafe_code)]
    let status = unsafe { libc::syscall(CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
    if status != 0 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let page = rustix::param::page_size() as u64;
    if counts[0] < extent.end.div_ceil(page) - extent.start / page {
        return Ok(None);
    }
    match rustix::fs::sendfile(socket, file, Some(&mut { extent.start }), length as usize) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::PERM) => Err(io::ErrorKind::Unsupported.into()),
        sent => Ok(Some(sent?)),
    }
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
fn send_if_cached(_: &File, _: Range<u64>, _: BorrowedFd<'_>) -> io::Result<Option<usize>> {
    Err(io::ErrorKind::Unsupported.into())
}
