//! The disk tier. Each drive has a log of blocks in segment files, and foyer for the records that are read whole.
//!
//! One thread appends to a drive's segment files, and deletes whole segments. Blocks are not synced, so a crash may
//! lose the newest. A read checks the CRC of each 16 KiB chunk that it uses. Each drive has threads of its own, so a
//! drive that hangs holds up nothing else.
//!
//! What the page cache holds is read and checked without a thread. A long read that the page cache lacks goes around
//! it, 1 MiB at a time and up to 8 MiB ahead. A full memory tier is offered only a sample of both kinds of read, which
//! is enough to find what is hot.
//!
//! `format` defines the files, `records` the small objects, and `reads` and `cursor` the ways to read.
//!
//! Nothing here fails a request or waits for the disk without a limit. Whatever goes wrong is a miss.

mod breaker;
mod cursor;
mod directory;
mod drive;
mod eviction;
mod faults;
mod format;
mod history;
mod index;
#[cfg(test)]
mod injector;
mod queue;
mod reads;
mod record_writer;
mod records;
mod rename;
mod segments;
mod shared;
mod staging;
#[cfg(test)]
mod tests;
mod threads;
mod tier;
mod writer;

pub use cursor::{Above, Cursor, DiskRead};
pub use format::{Chunks, staged_id};
pub use queue::STRETCH;
pub use tier::Disk;
