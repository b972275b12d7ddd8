//! The tuning values of `cache/fetch`, each with its reason. The sizes that the whole cache shares (grain, block and
//! stripe) are in `base/span.rs`.

use std::time::Duration;

use crate::cache::base::span::{BLOCK, STRIPE};
use crate::cache::disk::STRETCH;

// Lookups.

/// How many lookups that bring no bytes may be under way for one name and one set of terms. With only one, a reader
/// who came just too late to share it would wait for two round trips. Readers beyond this number share the next.
pub const MAX_REVALIDATIONS: usize = 3;
/// The same bound for lookups that bring bytes. It is higher because engines read many parts of a new object at once.
pub const MAX_LOOKUPS: usize = 16;
/// How far into a read its lookup searches for missing bytes. The search holds the name's lock, so it must be short,
/// and the reader's own fills reach anything further in time.
pub const LOOKUP_HORIZON: u64 = 4 * STRIPE;
/// A GET for checksums has no range, so the store sends the whole object. Hanging up on it costs the connection and
/// the bytes in flight. Up to this size it is cheaper to read to the end.
pub const LARGEST_WITH_CHECKSUMS: u64 = 2 * STRIPE;
/// How long the primary store, and then each replica, has to answer before the next is asked as well. A healthy store
/// answers in a tenth of this.
pub const REPLICA_DELAY: Duration = Duration::from_secs(1);
/// The most that is read of an error document, which is normally a few hundred bytes.
pub const MAX_ERROR_BODY: usize = 64 << 10;

// A shared cache.

/// How long it may take to begin its answer. It may have to ask the store, and its load balancer to try a second node.
pub const SHARED_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it may take for one block of a body. That is 50 kB/s.
pub const SHARED_BLOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// An answer is late once it has taken this many times as long as the store's do, and `LATE_AFTER` more. A late answer
/// is used, but counts as a failure.
pub const LATE_FACTOR: u32 = 4;
pub const LATE_AFTER: Duration = Duration::from_millis(500);
/// A longer answer is never late. Long reads queue behind each other on any link, and fetch ahead to make up for it. If
/// they left a busy shared cache, every node would load the same bytes from the store at the worst moment.
pub const LARGEST_LATE: u64 = 1 << 20;
/// The longest that it is left alone between two trials.
pub const LONGEST_SHARED_PAUSE: Duration = Duration::from_secs(300);
/// The most buckets for which its failures are remembered.
pub const MOST_SHARED_BUCKETS: u64 = 1024;

// Revalidation in the background. The first three divide the allowed age.

/// A hit starts a revalidation once half of the allowed age has passed, which leaves the other half for the answer.
pub const REFRESH_AFTER_DIVISOR: u32 = 2;
/// The pause between two attempts, so that a failing store gets four of them and not one for each hit.
pub const REFRESH_PAUSE_DIVISOR: u32 = 8;
/// How old an answer from a cache further up may be. At half, the answer would be due for a refresh as it arrived.
pub const REFRESH_UPSTREAM_AGE_DIVISOR: u32 = 4;
/// A page of a listing is renewed once it has saved this many requests. A LIST is priced like a dozen GETs, and the
/// decision is taken halfway through the page's life.
pub const WORTH_RENEWING: u32 = 6;
/// An object that a listing shows to be overwritten is fetched without a HEAD first, up to this size. For a larger one
/// the round trip matters little.
pub const LARGEST_FETCHED_ON_DOUBT: u64 = 1 << 20;

// Changes and writes.

/// A name that was changed around the proxy is likely to change again. It counts as changing for this many times its
/// allowed age, so that one slow turn of its writer does not end that.
pub const CHANGING_FOR_AGES: u32 = 3;
/// The longest that a name counts as changing, so that a long allowed age is not lost for good to one change.
pub const LONGEST_CHANGING: Duration = Duration::from_secs(300);
/// A write whose outcome was lost may still be queued inside the store. It is taken to be able to land for this long.
pub const LOST_WRITE_LINGER: Duration = Duration::from_secs(300);

// Memory.

/// What a lookup is charged: its request, and the head of its answer.
pub const LOOKUP_MEMORY: u64 = 32 << 10;
/// What a fill is charged for its connection's buffer, beside the block that it is filling.
pub const CONNECTION_MEMORY: u64 = 128 << 10;
/// The most that a reader is charged: one fill, and the blocks in the buffer of the client's connection. A longer hit
/// is streamed, so that a stalled client keeps no more than this from being evicted.
pub const READER_MEMORY: u64 = 1 << 20;
/// What the blocks of a hit that is served at once may weigh. This is more than the hit's length, because a small
/// piece from the page cache takes the space of a whole block.
pub const HEAVIEST_HIT: u64 = 2 * READER_MEMORY;

// Fills.

/// A fill that has had neither memory nor a waiting reader for this long gives up, since it holds a connection.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A fill that has been going for longer than this is far ahead of its reader, so from then on it gets memory only
/// with the priority of a prefetch.
pub const URGENT_FOR: Duration = Duration::from_secs(1);
/// Stopping a fill closes its connection. With no more than this left, a fill that nobody wants finishes instead.
pub const WORTH_FINISHING: u64 = 2 * BLOCK;
/// How many blocks of a fill go to the disk together: as many as the disk's log keeps side by side.
pub const WRITTEN_TOGETHER: usize = (STRETCH / BLOCK) as usize;

// Readers.

/// How often a reader asks anew for one block. A shared fill can end for reasons that do not concern this reader, so
/// a few attempts are normal under load; the bound only prevents an endless loop.
pub const READER_ATTEMPTS: u32 = 8;
/// A longer range that reaches the object's end is taken to be open-ended. A shorter one may well be a download's last
/// part, and wastes little if the client does hang up.
pub const LONGEST_CERTAIN_TAIL: u64 = 2 * STRIPE;
/// The read-ahead with which a read starts: four stripes are under way while one is being read.
pub const FIRST_WINDOW: u64 = 5 * STRIPE;
/// The widest read-ahead. At 80 MB/s for each connection, this many stripes bring 5 GB/s.
pub const LARGEST_WINDOW: u64 = 64 * STRIPE;
/// A store that keeps a client waiting for less than this in a stripe is quick. A wider window would only take memory.
pub const LONG_WAIT: Duration = Duration::from_millis(40);
/// A slow client's window is one stripe plus what the client reads in this time. More might be evicted unread.
pub const LEAD: Duration = Duration::from_secs(1);

// Long listings. `long_listing/split/tests.rs` prints what these cost and gain on many shapes of keys.

/// The requests that a listing may send beside its second page, before any page ahead has been of use.
pub const FIRST_LISTING_CREDIT: usize = 3;
/// The further requests that each page earns which was served from pages ahead. A listing that is given up has then
/// cost at most this many times what its client took.
pub const CREDIT_PER_PAGE: usize = 5;
/// How far a listing runs ahead of a quick client. Some ranges take several round trips, and have to start early.
pub const MOST_PAGES_AHEAD: usize = 96;
/// The most requests that one listing has under way. All of them may lie beyond the listing's end, and be wasted.
pub const MOST_PAGES_UNDER_WAY: usize = 40;
/// The length of a range, in pages, while guesses are good. A little under one, so that one request usually covers it.
pub const SHORTEST_RANGE: f64 = 0.9;
/// The length to which ranges grow while guesses are bad. Each range wastes part of a page, so longer ones waste less.
pub const LONGEST_RANGE: f64 = 4.0;
/// Pages ahead are dropped once their client has been silent for this long, even if they may be older.
pub const LONGEST_LISTING_PAUSE: Duration = Duration::from_secs(10);
/// A page ahead is neither retried nor hedged. So its client waits for it only this many times as long as the listing's
/// own pages took, but at least for `LEAST_PATIENCE`, and then asks the store.
pub const PATIENCE_FACTOR: u32 = 4;
pub const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// The most listings that are remembered between two pages. Most are first pages that no client follows up.
pub const MOST_PARKED_LISTINGS: usize = 256;

// Prefetches.

/// A prefetch that got no memory for this long is dropped, since its client has probably come by then.
pub const PREFETCH_TIMEOUT: Duration = Duration::from_secs(5);
/// A prefetch reads across this much that is cached: that takes a connection a millisecond, and saves a request.
pub const WORTH_READING_ACROSS: u64 = 64 << 10;
/// How long hits on a name are reported to the prefetcher after it was listed or missed. If no miss comes in that time,
/// there is nothing to prefetch, and the reports only slow hits down.
pub const FOLLOW_FOR: Duration = Duration::from_secs(30);
/// Telling whether an object is cached whole takes a walk over its blocks. A larger object counts as not cached.
pub const LARGEST_SURVEYED: u64 = 1 << 30;
