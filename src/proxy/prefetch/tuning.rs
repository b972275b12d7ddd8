//! The numbers that decide how much is prefetched, and how soon. A few that only size one predictor's own state stand
//! beside that state.
//!
//! After changing one, compare the tables of recorded jobs as `CONTRIBUTING.md` describes, bytes as well as time.

use std::time::Duration;

use crate::cache::span::STRIPE;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

// The waste account.

/// Each byte that a client reads pays for this many prefetched bytes that nobody uses. The docs promise this bound.
pub const WASTE: u64 = 3;
/// A predictor stops in a dataset once this many of its plans there have gone unused. It is as many files as are
/// ever opened ahead, so a scan that goes well is not held up.
pub const PATIENCE: u32 = 64;
/// Each plan that is used makes up for this many, so a predictor goes on while a third of its plans are used.
pub const REWARD: u32 = 3;
/// The unused plans that a predictor may have in all those datasets together in which none has been used yet. It is
/// enough for an engine that opens this many files before it reads any.
pub const TRIAL: u32 = 16;
/// What may be fetched in vain of indexes and logs, before a client has read anything. That is the first block of 16 files.
pub const MOST_BORROWED: u64 = 4 * MIB;
/// A plan that could not start for this long is out of date.
pub const PLAN_TTL: Duration = Duration::from_secs(10);
/// How many plans of one predictor may wait in a dataset's account.
pub const MAX_WAITING: usize = 128;
/// How many of them are remembered there until they are used. That is the column chunks of a dozen files.
pub const MAX_EXPECTED: usize = 1024;

// The executor.

/// The plans that may run or wait for a connection. Each holds about 4 KiB.
pub const MAX_JOBS: usize = 2048;
/// The plans that run at a time.
pub const CONNECTIONS: usize = 176;
/// How many of those may be for objects that no client has opened yet. The rest are kept for the objects being read.
pub const CONNECTIONS_FOR_LATER: usize = 128;

// Opening an object.

/// Holds most footers and headers, and is what most engines ask for first.
pub const INDEX: u64 = 64 * KIB;
/// Engines guess at a footer's length, and ask for up to this much. A longer read of a file's end is a read of data.
pub const LONGEST_TAIL_READ: u64 = 512 * KIB;
/// Polars reads this much of a file's end, and DuckDB up to this much. Until a client has shown what it reads, this is
/// fetched of files that are 16 times as large.
pub const LIKELY_TAIL_READ: u64 = 256 * KIB;
/// A GeoTIFF's header of this length has room for 65,000 tiles.
pub const LONGEST_HEADER: u64 = MIB;
/// The most fetches for the parts of one file's index that lie among its data.
pub const SCATTERED_INDEX_FETCHES: usize = 4;
/// HDF5 reads its metadata in pieces of up to this size.
pub const LONGEST_METADATA_READ: u64 = 4 * KIB;
/// A client that has missed this many such pieces of a file is taken to be walking through its groups.
pub const HEADER_MISSES: usize = 2;
/// What a connection carries in a round trip. A file up to this size costs little more than any part of it.
pub const SMALL_FILE: u64 = 4 * MIB;
/// A file counts as densely read from this share on. Fetching all of it then takes at worst 2.5 times the bytes.
pub const DENSE: f32 = 0.4;
/// The rest of a densely read object is fetched only up to this size. In a larger one, it might be evicted unread.
pub const LARGEST_DENSE: u64 = 16 * STRIPE;
/// How much is fetched ahead of an object that will be read whole. The reader's own read-ahead brings the rest.
pub const LARGEST_OPENING: u64 = 4 * STRIPE;
/// If the freshness rules make each opening wait for a round trip anyway, prefetching saves only the transfer. That
/// is worth one more request from this size on.
pub const WORTH_A_REQUEST: u64 = MIB;

// Streams.

/// Two adjacent reads happen by chance, and three are a pattern. The same goes for adjacent files and numbers.
pub const STEPS_TO_TRUST: usize = 3;
/// The window is this many times what the stream has read, so a reader that stops early wastes little.
pub const STREAM_GROWTH: u64 = 4;
/// The same for HDF5 and the like, whose readers take a few chunks of an array and then jump.
pub const CHUNKED_STREAM_GROWTH: u64 = 1;
/// A reader that has come this far in a file that is read whole does not only peek at its header.
pub const PAST_THE_HEADER: u64 = MIB;
/// Ten stripes keep ten connections or more busy, which is about what one client can take.
pub const LARGEST_WINDOW: u64 = 10 * STRIPE;

// Columns.

/// A scan's columns are fetched this many row groups ahead for each that it has read. That is so many that only
/// credit holds a scan back.
pub const SCAN_GROWTH: u32 = 32;
/// The same for a query that has skipped more row groups than it has read. Its filter may end the scan at any time.
pub const FILTERED_SCAN_GROWTH: u32 = 4;
pub const GROUPS_AHEAD: u32 = 256;
/// The most that is predicted of one row group.
pub const COLUMN_BYTES_AHEAD: u64 = 4 * STRIPE;
/// A table counts as explored once different queries have read one in this many of its bytes.
pub const EXPLORED_SHARE: u64 = 5;
/// The rest of an explored table is fetched only up to this size, which a few seconds and a few cents pay for.
pub const LARGEST_EXPLORED: u64 = 512 * MIB;
/// The rest of a Lance column is fetched once one in this many of its bytes has been missed.
pub const COLUMN_SHARE: u64 = 8;
/// A shorter miss counts as this much, since the round trip costs more than the bytes.
pub const SHORTEST_MISS: u64 = 128 * KIB;
/// After this long without a read, the next read belongs to another query.
pub const SCAN_TTL: Duration = Duration::from_secs(10);

// The next objects.

/// Listed files are opened this many times further ahead than the number that were read in order.
pub const LISTED_GROWTH: usize = 8;
pub const LISTED_FILES_AHEAD: usize = 64;
/// Opening a file is cheap up to this many bytes, so that a listing's first file is reason enough to open the next.
pub const CHEAP_OPENING: u64 = 512 * KIB;
/// How many workers can be followed through one listing, each at its own place.
pub const MAX_STRETCHES: usize = 256;
/// The growth and the limit for names that count up. Both are lower, since a guessed name may not exist.
pub const COUNTED_GROWTH: u64 = 4;
pub const COUNTED_NAMES_AHEAD: u64 = 32;
/// The most that is fetched ahead of one reader, over all its next objects.
pub const BYTES_AHEAD: u64 = 64 * MIB;
/// How many files are opened of a listing that was itself predicted.
pub const FILES_OF_A_LISTING: usize = 4;
/// Fewer reads in no order are a sample, or a few lookups.
pub const SHUFFLED_AFTER: usize = 16;
/// Once the rest of a set is wanted, each read brings up to this many others, so a few reads fill all connections.
pub const FILES_PER_READ: usize = 32;
/// A table is listed once a client has opened this many of its files that no log or listing named. Fewer are a lookup.
pub const FILES_TO_LIST: usize = 3;
/// A table of up to this many files has them all opened, and one of up to this many manifests has them all fetched.
pub const FEW_FILES: usize = 32;
/// A table's data files, index files and manifests lie in at most this many datasets.
pub const DATASETS_OF_A_TABLE: usize = 4;
/// A query that has opened one in this many of a larger table's files is taken for a scan.
pub const SCAN_SHARE: usize = 10;

// Traces.

/// What is fetched before the job has shown that it is the same as last time. The docs promise this bound.
pub const TRACE_FIRST_CREDIT: u64 = 64 * MIB;
/// The most that is fetched ahead of the job, if a quarter of the memory tier is not less.
pub const TRACE_BYTES_AHEAD: u64 = 256 * MIB;
/// Confirmations age, so no more steps than this are fetched beyond the furthest that the job has reached.
pub const TRACE_STEPS_AHEAD: usize = 1024;
/// The steps that run at a time. The others stay in the trace, so that none is fetched if the job skips them.
pub const TRACE_STEPS_UNDER_WAY: usize = 96;

// Memory.

/// The state of a file, a dataset or a listing is dropped once it has been idle for this long.
pub const FORGET_AFTER: Duration = Duration::from_secs(600);
/// For each map that a predictor keeps, which then has room for a thousand files or datasets, or more.
pub const STATE_BYTES: u64 = 2 * MIB;
/// For the layouts of Parquet files. That is 300,000 column chunks.
pub const LAYOUT_BYTES: u64 = 12 * MIB;
/// For the files that queries are going through, and again for those that tables' logs name. That is 25,000 files.
pub const SCAN_BYTES: u64 = 6 * MIB;
/// For the names of listings, besides a 32nd of the memory tier. That is 100,000 names.
pub const LISTING_BYTES: u64 = 8 * MIB;
/// For the accounts of all datasets, with the plans that wait in them.
pub const ACCOUNT_BYTES: u64 = 8 * MIB;
