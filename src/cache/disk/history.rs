//! The file in which eviction keeps what it knows from a stop to the next start.
//!
//! A job under `nearside run` has a new process for each epoch. Without the ghosts, every epoch of a loop that is
//! larger than the disk would look like new work, and would evict the blocks that it is about to read.
//!
//! The file has numbers of 4 bytes: the clock, how many segments and how many ghosts follow, three numbers for each
//! segment, and three for each ghost. It has no checksum, since wrong numbers can only lead to a poor choice.
//!
//! A crash leaves no new file, so one pass of such a loop may then have no hits.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};

use super::directory::{Directory, PAGE, private};
use super::faults::Access;
use crate::cache::policy::{Ghosts, History};

const NAME: &str = "history";
const ROW: u64 = 12;
/// Even with the smallest blocks, the file is below this part of the drive.
const LARGEST_SHARE: u64 = 8;

/// When the typical block of each segment was last read, and when before that, by the segment's number.
pub type SegmentReads = BTreeMap<u32, History>;

/// What the file takes up.
pub fn length(ghosts: &Ghosts, segments: usize) -> u64 {
    (ROW * (1 + segments + ghosts.words().len() / 3) as u64).next_multiple_of(PAGE)
}

pub fn write(directory: &Directory, now: u32, reads: &SegmentReads, ghosts: &Ghosts) -> io::Result<()> {
    directory.enter(Access::Write)?;
    let file = private()
        .create(true)
        .truncate(true)
        .open(directory.path().join(NAME))?;
    let mut file = BufWriter::with_capacity(256 << 10, file);
    let head = [now, reads.len() as u32, (ghosts.words().len() / 3) as u32];
    let segments = reads
        .iter()
        .flat_map(|(number, [last, previous])| [number, last, previous]);
    for word in head.iter().chain(segments).chain(ghosts.words()) {
        file.write_all(&word.to_le_bytes())?;
    }
    file.flush()
}

/// Gives the clock, the segments' reads and the ghosts. A file that is damaged, or too large for a drive of `limit`
/// bytes, is deleted, since nothing would count the space that it takes.
pub fn read(directory: &Directory, limit: u64) -> io::Result<(u32, SegmentReads, Ghosts)> {
    directory.enter(Access::Read)?;
    let path = directory.path().join(NAME);
    decode(File::open(&path)?, limit).inspect_err(|_| _ = fs::remove_file(&path))
}

fn decode(file: File, limit: u64) -> io::Result<(u32, SegmentReads, Ghosts)> {
    let length = file.metadata()?.len();
    let mut file = BufReader::with_capacity(256 << 10, file);
    let mut word = || {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    };
    let [now, segments, ghosts] = [word()?, word()?, word()?];
    if length != ROW * (1 + u64::from(segments) + u64::from(ghosts)) || length > limit / LARGEST_SHARE {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut reads = SegmentReads::new();
    for _ in 0..segments {
        reads.insert(word()?, [word()?.min(now), word()?.min(now)]);
    }
    let mut ghosts = Ghosts::new(ghosts as usize);
    for place in ghosts.words_mut() {
        *place = word()?;
    }
    Ok((now, reads, ghosts))
}
