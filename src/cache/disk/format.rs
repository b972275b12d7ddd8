//! The bytes on disk. Any change to the log's or the state's needs a new [`VERSION`].
//!
//! All files are in `nearside-cache/` under `cache.disk_path`, readable by their owner alone. Other files are left
//! alone. Numbers are little-endian, and checksums are CRC-32C.
//!
//! - `lock` is empty; the owner holds a lock on it.
//! - `state` has `nearside`, the version (4 bytes) and a random salt (32); for each purge, its generation (8), its
//!   prefix's length (4) and the prefix; and a checksum. It is replaced atomically, through `state.new`.
//! - `NNNNNNNN.index` has `M` for main or `W` for window; then for each block its name (8), version (8), offset in the
//!   object (8), position in the data file (4), length (4) and a checksum.
//! - `NNNNNNNN.data` has the blocks, in chunks of 16 KiB. After each chunk comes a checksum of its name, version, offset
//!   and bytes, so good bytes in the wrong place do not pass.
//! - `records-SIZE/` has foyer's files, one for each region of that size, in foyer's format.
//!
//! A block's *name* is the first 8 bytes of a SHA-256 over the salt, the generation of the longest purged prefix (0 if
//! none), the upstream's identity and `BUCKET/KEY`. Its *version* continues that hash over the ETag and the object's
//! size. Each text is preceded by its length in 4 bytes.

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;

use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};

use crate::cache::base::address::{ContentId, Scheme};
use crate::cache::base::buffers::Buffer;

const MAGIC: &[u8] = b"nearside";
const VERSION: u32 = 1;
/// No block is longer, or crosses a multiple of this in its object.
pub const BLOCK: u64 = 256 << 10;
const _: () = assert!(BLOCK == crate::cache::base::span::BLOCK);
/// Each chunk of a block has its own checksum, so that a small read checks little more than it wants.
const CHUNK: usize = 16 << 10;
const CHUNKS: usize = BLOCK as usize / CHUNK;
const CHECKSUM: usize = 4;
pub const LOCATION: usize = 36;

/// Where a block starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub id: ContentId,
    pub offset: u64,
}

impl Key {
    /// Whether a block of `length` may start here.
    pub fn fits(self, length: u64) -> bool {
        (1..=BLOCK - self.offset % BLOCK).contains(&length) && self.offset.checked_add(length).is_some()
    }

    fn put(self, mut out: impl BufMut) {
        out.put_u64_le(self.id.name);
        out.put_u64_le(self.id.version);
        out.put_u64_le(self.offset);
    }

    /// Covers the chunk's identity too, so that good bytes in the wrong place do not pass.
    fn checksum(self, chunk: usize, bytes: &[u8]) -> [u8; CHECKSUM] {
        let mut identity = [0; 24];
        Self {
            offset: self.offset + (chunk * CHUNK) as u64,
            ..self
        }
        .put(&mut identity[..]);
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update(&identity);
        digest.update(bytes);
        (digest.finalize() as u32).to_le_bytes()
    }
}

/// Bytes that have passed their checksums, and where they start in their object.
pub struct Chunks {
    pub start: u64,
    pub data: Buffer,
}

/// Says where in a segment's data file a block is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub key: Key,
    pub position: u32,
    pub length: u32,
}

impl Location {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        self.key.put(&mut *out);
        out.put_u32_le(self.position);
        out.put_u32_le(self.length);
        out.put_u32_le(crc32_iscsi(&out[start..]));
    }

    fn decode(bytes: &[u8; LOCATION]) -> Option<Self> {
        let mut fields = verified(bytes)?;
        let id = ContentId {
            name: fields.get_u64_le(),
            version: fields.get_u64_le(),
        };
        let key = Key {
            id,
            offset: fields.get_u64_le(),
        };
        let position = fields.get_u32_le();
        let length = fields.get_u32_le();
        key.fits(length.into()).then_some(Self { key, position, length })
    }

    /// The position after the block.
    pub fn end(&self) -> u64 {
        u64::from(self.position) + stored_length(self.length as usize)
    }

    /// A position whose page a large block shares with no other.
    pub fn middle(&self) -> u64 {
        u64::from(self.position) + u64::from(self.length / 2)
    }

    /// The whole chunks that hold `wanted`. Both count from the block's start.
    fn covering(&self, wanted: &Range<usize>) -> Range<usize> {
        wanted.start / CHUNK * CHUNK..wanted.end.next_multiple_of(CHUNK).min(self.length as usize)
    }

    /// What a read of `wanted` takes from the data file.
    pub fn extent(&self, wanted: &Range<usize>) -> Range<u64> {
        let covered = self.covering(wanted);
        let position = u64::from(self.position);
        position + stored_length(covered.start)..position + stored_length(covered.end)
    }

    /// Reads and checks the whole chunks that hold `wanted`, in one call of `read_at`, which scatters the bytes straight
    /// to their places. Damage is `InvalidData`, and too few bytes are `UnexpectedEof`.
    pub fn read(
        &self,
        wanted: Range<usize>,
        read_at: impl FnOnce(&mut [IoSliceMut<'_>], u64) -> io::Result<usize>,
    ) -> io::Result<Chunks> {
        let covered = self.covering(&wanted);
        let extent = self.extent(&wanted);
        let mut data = Buffer::to_overwrite(covered.len());
        let mut checksums = [[0; CHECKSUM]; CHUNKS];
        let mut slices = Vec::with_capacity(2 * CHUNKS);
        for (bytes, checksum) in data.as_mut().chunks_mut(CHUNK).zip(&mut checksums) {
            slices.extend([IoSliceMut::new(bytes), IoSliceMut::new(checksum)]);
        }
        if (read_at(&mut slices, extent.start)? as u64) < extent.end - extent.start {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "a data file is cut short"));
        }
        for (chunk, [bytes, checksum]) in (covered.start / CHUNK..).zip(slices.as_chunks::<2>().0) {
            if self.key.checksum(chunk, bytes) != **checksum {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "a block fails its checksum"));
            }
        }
        Ok(Chunks {
            start: self.key.offset + covered.start as u64,
            data,
        })
    }
}

/// What a block of `length` takes in a data file.
pub fn stored_length(length: usize) -> u64 {
    (length + length.div_ceil(CHUNK) * CHECKSUM) as u64
}

/// Hands `write` the block as it is stored.
pub fn write_block<T>(key: Key, data: &[u8], write: impl FnOnce(&mut [IoSlice<'_>]) -> T) -> T {
    let checksums = Vec::from_iter(
        data.chunks(CHUNK)
            .enumerate()
            .map(|(chunk, bytes)| key.checksum(chunk, bytes)),
    );
    let pairs = data.chunks(CHUNK).zip(&checksums);
    write(&mut Vec::from_iter(pairs.flat_map(|(bytes, checksum)| {
        [IoSlice::new(bytes), IoSlice::new(checksum)]
    })))
}

/// The entries of an index file after its first byte, each `None` if it is damaged or lies beyond `data_length`.
pub fn decode_index(file: &[u8], data_length: u64) -> impl ExactSizeIterator<Item = Option<Location>> {
    let (entries, _incomplete) = file.get(1..).unwrap_or_default().as_chunks::<LOCATION>();
    let decode = move |entry| Location::decode(entry).filter(|location| location.end() <= data_length);
    entries.iter().map(decode)
}

pub fn encode_state(scheme: &Scheme) -> Vec<u8> {
    let mut out = [MAGIC, &VERSION.to_le_bytes(), &scheme.salt].concat();
    for (prefix, generation) in &scheme.purges {
        out.put_u64_le(*generation);
        out.put_u32_le(prefix.len() as u32);
        out.put_slice(prefix);
    }
    out.put_u32_le(crc32_iscsi(&out));
    out
}

/// `None` if it is damaged or of another version.
pub fn decode_state(bytes: &[u8]) -> Option<Scheme> {
    let fields = verified(bytes)?
        .strip_prefix(MAGIC)?
        .strip_prefix(&VERSION.to_le_bytes())?;
    let (salt, mut rest) = fields.split_first_chunk()?;
    let mut scheme = Scheme {
        salt: *salt,
        purges: Default::default(),
    };
    while !rest.is_empty() {
        let generation = rest.try_get_u64_le().ok()?;
        let length = rest.try_get_u32_le().ok()?;
        scheme
            .purges
            .insert(rest.split_off(..length as usize)?.into(), generation);
    }
    Some(scheme)
}

fn verified(bytes: &[u8]) -> Option<&[u8]> {
    let (fields, checksum) = bytes.split_last_chunk()?;
    (crc32_iscsi(fields) == u32::from_le_bytes(*checksum)).then_some(fields)
}
