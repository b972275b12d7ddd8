//! foyer's files, one for each region of the ring.
//!
//! foyer would make them sparse and readable by all, forget their order at a restart, and wait for ever if none is
//! empty. So they are put in order before it opens them. Their lengths are what they take up.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, Hasher};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::cache::disk::directory::{Directory, PAGE, if_found, private};
use crate::cache::disk::faults::Access;

const PREFIX: &str = "foyer-storage-direct-fs-";
/// From a page of index and one record, to what foyer's 32-bit offsets allow.
const SIZE_SHIFTS: std::ops::RangeInclusive<u32> = 13..=31;
/// The size of existing regions is kept as long as the drive has so many of them, when `cache.disk` changes.
const USABLE_COUNTS: std::ops::RangeInclusive<u64> = 8..=4096;

pub struct Regions {
    path: PathBuf,
    pub size: u64,
}

/// A region that holds records.
pub struct Used {
    pub number: u32,
    length: u64,
}

impl Regions {
    /// The regions of an earlier run, if they suit `capacity`. Others are deleted.
    pub fn find(directory: &Directory, capacity: u64) -> io::Result<Self> {
        directory.enter(Access::Read)?;
        let of_size = |size| Self {
            path: directory.path().join(format!("records-{size}")),
            size,
        };
        // Evicting one loses little, and each holds a descriptor.
        let ideal = (capacity / 128).max((capacity / 32).min(1 << 20)).max(1);
        let ideal = 1 << ideal.ilog2().clamp(*SIZE_SHIFTS.start(), *SIZE_SHIFTS.end());
        let mut found = None;
        for regions in SIZE_SHIFTS.map(|shift| of_size(1 << shift)) {
            if !regions.path.is_dir() {
                continue;
            }
            if found.is_none() && (regions.size == ideal || USABLE_COUNTS.contains(&(capacity / regions.size))) {
                found = Some(regions);
            } else {
                regions.delete(directory)?;
            }
        }
        Ok(found.unwrap_or_else(|| of_size(ideal)))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Leaves the files numbered `0..count`, with the newest records, and at least one empty. Gives the others, oldest first.
    pub fn prepare(&self, directory: &Directory, count: u32) -> io::Result<Vec<Used>> {
        directory.enter(Access::Delete)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let mut used = self.keep_newest(count as usize - 1)?;
        let mut free = Vec::from_iter(
            (0..count)
                .rev()
                .filter(|number| used.iter().all(|each| each.number != *number)),
        );
        for region in used.iter_mut().filter(|region| region.number >= count) {
            let number = free.pop().ok_or(ErrorKind::StorageFull)?;
            fs::rename(self.file(region.number), self.file(number))?;
            region.number = number;
        }
        for number in free {
            private().create_new(true).open(self.file(number))?;
        }
        Ok(used)
    }

    /// Undoes foyer's extending of every file.
    pub fn restore_lengths(&self, count: u32, used: &[Used]) -> io::Result<()> {
        for number in 0..count {
            let length = used
                .iter()
                .find(|each| each.number == number)
                .map_or(0, |each| each.length);
            private().open(self.file(number))?.set_len(length)?;
        }
        Ok(())
    }

    /// How many files there are, and the bytes in them.
    pub fn measure(&self, directory: &Directory) -> io::Result<(u32, u64)> {
        directory.enter(Access::Read)?;
        let numbers = self.numbers()?;
        let mut bytes = 0;
        for number in &numbers {
            bytes += fs::metadata(self.file(*number))?
                .len()
                .min(self.size)
                .next_multiple_of(PAGE);
        }
        Ok((numbers.len() as u32, bytes))
    }

    pub fn delete(&self, directory: &Directory) -> io::Result<()> {
        if !self.numbers()?.is_empty() {
            directory.enter(Access::Delete)?;
            self.keep_newest(0)?;
        }
        // It stays if it has files that are not ours.
        _ = fs::remove_dir(&self.path);
        Ok(())
    }

    /// Deletes the oldest first, so that a crash leaves no value without the removal that followed it.
    fn keep_newest(&self, count: usize) -> io::Result<Vec<Used>> {
        let mut used = Vec::new();
        for number in self.numbers()? {
            match self.first_sequence(number) {
                Some(sequence) => {
                    let length = fs::metadata(self.file(number))?.len().min(self.size);
                    used.push((sequence, Used { number, length }));
                }
                None => fs::remove_file(self.file(number))?,
            }
        }
        used.sort_by_key(|(sequence, _)| *sequence);
        for (_, region) in used.drain(..used.len().saturating_sub(count)) {
            fs::remove_file(self.file(region.number))?;
        }
        Ok(used.into_iter().map(|(_, region)| region).collect())
    }

    /// foyer begins a region with a page that has a checksum (8 bytes) and a count (4), and then each record's hash (8)
    /// and sequence number (8). `None` if the region is empty or damaged.
    fn first_sequence(&self, number: u32) -> Option<u64> {
        let mut page = [0; PAGE as usize];
        fs::File::open(self.file(number)).ok()?.read_exact(&mut page).ok()?;
        let (checksum, index) = page.split_first_chunk()?;
        let mut hasher = foyer::DefaultHasher::default().build_hasher();
        hasher.write(index);
        if hasher.finish() != u64::from_be_bytes(*checksum) {
            return None;
        }
        Some(u64::from_be_bytes(*index[12..].first_chunk()?))
    }

    /// Files with other names are not ours.
    fn numbers(&self) -> io::Result<Vec<u32>> {
        let mut numbers = Vec::new();
        for entry in if_found(fs::read_dir(&self.path))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name();
            let number = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse().ok());
            if entry.file_type()?.is_file() {
                numbers.extend(number.filter(|number| self.file(*number) == entry.path()));
            }
        }
        Ok(numbers)
    }

    fn file(&self, number: u32) -> PathBuf {
        self.path.join(format!("{PREFIX}{number:08}"))
    }
}
