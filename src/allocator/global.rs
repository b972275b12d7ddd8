//! The allocator's dealings with raw memory: mapping it, handing it out, and giving its pages back.
//!
//! An allocator cannot be written without `unsafe`. `docs/performance.md` has what this one gains, under "Memory".
//!
//! The bracketed figures there are those of a build that has no pool, and that does not shrink its cache when the
//! process wastes memory. With the system's allocator in that build, heaptrack shows a live heap of 208 MiB at the
//! peak, for a cache of 64 MiB and 64 workers, and nearly all of it is buffers. mimalloc alone needs 432 MiB for the
//! same work, so about half of that is memory which the allocator holds and nothing uses.

#![allow(unsafe_code, reason = "this is the program's allocator")]

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
// parking_lot's mutex allocates when threads wait for it.
use std::sync::{Mutex, MutexGuard, PoisonError};

use mimalloc::MiMalloc;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::param::page_size;

use super::slots::{FreeSlots, Slot, slot_size};

/// New slots are cut from mappings of this size. Linux allows a process only 65,530 mappings.
const MAPPING: usize = 64 << 20;
const HUGE_PAGE: usize = 2 << 20;

static FREE: Mutex<FreeSlots> = Mutex::new(FreeSlots::new());
/// It has a lock of its own, so that a thread that waits for a huge page does not hold up those that find a free slot.
static NEWEST: Mutex<Mapping> = Mutex::new(Mapping {
    whole: 0..0,
    used_until: 0,
    resident_until: 0,
});

pub struct Allocator;

// SAFETY: A layout alone decides between the pool and mimalloc, and a block is freed with the layout that it was
// allocated with, so it returns to where it came from. A slot is at least as large as its layout, which needs no
// alignment. It is cut from a mapping once, and is then either in `FREE` or with one owner. Nothing here panics.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match pooled_size(layout) {
            Some(size) => take_slot(size).map_or(null_mut(), with_exposed_provenance_mut),
            // SAFETY: The caller has made the same promises to us.
            None => unsafe { MiMalloc.alloc(layout) },
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: As in `alloc`, and the bytes that are zeroed have just been allocated.
        unsafe {
            if pooled_size(layout).is_none() {
                return MiMalloc.alloc_zeroed(layout);
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match pooled_size(layout) {
            Some(size) => free_slot(Slot {
                size,
                address: block.expose_provenance(),
            }),
            // SAFETY: With this layout, the block came from mimalloc.
            None => unsafe { MiMalloc.dealloc(block, layout) },
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: The caller promises that the new layout is valid, and that `block` has the old one. The copy is
        // between two live blocks, and no longer than either.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(new_size, layout.align());
            match (pooled_size(layout), pooled_size(new_layout)) {
                (None, None) => MiMalloc.realloc(block, layout, new_size),
                (old, new) if old == new => block,
                _ => {
                    let moved = self.alloc(new_layout);
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, layout.size().min(new_size));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

/// Only byte buffers have an alignment of one. Other values of their sizes are few and short-lived, and hyper makes
/// some for each request, which must not take the pool's lock.
#[inline]
fn pooled_size(layout: Layout) -> Option<usize> {
    if layout.align() == 1 {
        slot_size(layout.size())
    } else {
        None
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_slot(size: usize) -> Option<usize> {
    let free = lock(&FREE).take(size);
    free.or_else(|| lock(&NEWEST).cut(size))
}

fn free_slot(slot: Slot) {
    let mut free = lock(&FREE);
    free.put_spare(slot);
    while let Some(surplus) = free.take_surplus() {
        drop(free);
        // Where pages are larger than 4 KiB, those at a slot's ends are shared with its neighbours.
        let start = surplus.address.next_multiple_of(page_size());
        let end = (surplus.address + surplus.size) / page_size() * page_size();
        if start < end {
            // SAFETY: The pages lie within a slot that has no owner, and that no other thread can take.
            _ = unsafe { madvise(pointer(start), end - start, Advice::LinuxDontNeed) };
        }
        free = lock(&FREE);
        free.put_released(surplus);
    }
}

struct Mapping {
    whole: Range<usize>,
    used_until: usize,
    resident_until: usize,
}

impl Mapping {
    /// The address of a slot that was never used; `None` if the system has no memory.
    fn cut(&mut self, size: usize) -> Option<usize> {
        if self.used_until + size > self.whole.end {
            *self = Self::new()?;
        }
        let address = self.used_until;
        self.used_until += size;
        if self.used_until > self.resident_until {
            self.fault_in_huge_page();
        }
        Some(address)
    }

    fn new() -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel chooses the address, so nothing is overwritten.
        let mapped = unsafe { mmap_anonymous(null_mut(), MAPPING + HUGE_PAGE, access, MapFlags::PRIVATE) };
        let start = mapped.ok()?.expose_provenance().next_multiple_of(HUGE_PAGE);
        Some(Self {
            whole: start..start + MAPPING,
            used_until: start,
            resident_until: start,
        })
    }

    /// One fault of a huge page is far cheaper than 512 small ones. But huge pages are allowed for this moment alone,
    /// or the kernel would later fill the released slots in again to make more of them. A refusal costs only speed.
    fn fault_in_huge_page(&mut self) {
        // SAFETY: The advice changes no contents. The byte lies in this mapping, in the slot that is being cut.
        unsafe {
            _ = madvise(pointer(self.whole.start), MAPPING, Advice::LinuxHugepage);
            pointer(self.resident_until).cast::<u8>().write_volatile(0);
            _ = madvise(pointer(self.whole.start), MAPPING, Advice::LinuxNoHugepage);
        }
        self.resident_until += HUGE_PAGE;
    }
}

fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

/// The process's resident memory. If that is more than `expected`, mimalloc first returns the pages that are free,
/// which it would otherwise keep for a second.
pub fn resident_bytes(expected: u64) -> Option<u64> {
    let measure = || {
        let pages = procfs::process::Process::myself().ok()?.statm().ok()?.resident;
        Some(pages * page_size() as u64)
    };
    let resident = measure()?;
    if resident <= expected {
        return Some(resident);
    }
    // SAFETY: Any thread may call this at any time outside the allocator.
    unsafe { libmimalloc_sys::mi_collect(true) };
    measure()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tests run with this allocator, so their vectors come from it.
    #[test]
    fn buffers_keep_their_bytes_as_they_grow_shrink_and_change_threads() {
        let shared = Mutex::new(Vec::<Vec<u8>>::new());
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let shared = &shared;
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(seed);
                    for step in 0..600 {
                        let mut buffer = vec![0; random.usize(1..600 << 10) >> random.u32(..7)];
                        assert!(!buffer.contains(&1));
                        buffer.fill(1);
                        let kept = random.usize(..600 << 10).min(buffer.len());
                        buffer.truncate(kept);
                        buffer.shrink_to_fit();
                        buffer.reserve_exact(random.usize(..300 << 10));
                        lock(shared).push(buffer);
                        if step % 300 == 299 {
                            for buffer in std::mem::take(&mut *lock(shared)) {
                                assert!(!buffer.contains(&0));
                            }
                        }
                    }
                });
            }
        });
    }
}
