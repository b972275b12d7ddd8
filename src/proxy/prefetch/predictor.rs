//! The interface that all predictors have: an observation in, plans out.

use super::format::Format;
use super::format::log::Named;
use super::known::file::FileFacts;
use super::known::listings::Place;
use super::known::profile::{Opening, Profile};
use super::plan::{Finding, Plan};
use super::tuning::PATIENCE;
use crate::cache::span::Span;
use crate::cache::{Limits, Moment};
use crate::s3::{ByteRange, Listing, Name, Query};

/// Guesses what clients will ask for next. It keeps its own state, and does no I/O. It need not check what is cached,
/// what the client's access key may read or what it may spend, since the executor does all that.
pub trait Predictor: Send + Sync {
    /// Adds its plans to `plans`, the most urgent first.
    fn predict(&self, seen: &Observation<'_>, plans: &mut Vec<Plan>);

    /// How many of its plans may go unused in a dataset before it is stopped there. With `None`, only its credit stops it.
    fn patience(&self) -> Option<u32> {
        Some(PATIENCE)
    }
}

/// Something that happened to a name, with what is known of the name's surroundings.
pub struct Observation<'a> {
    pub name: &'a Name,
    pub what: &'a What<'a>,
    /// The ages that the rules allow for the name.
    pub limits: Limits,
    /// The directory of the name's dataset, as `BUCKET/PREFIX/`.
    pub dataset: &'a str,
    pub profile: Profile,
    /// Where a client's listing named the object, if one did.
    pub place: Option<&'a Place>,
    /// What is known of the version that is being read in parts. It is empty for any other observation.
    pub file: &'a FileFacts,
    pub means: Means,
    /// The plans that the predictors before this one have made of the same observation.
    pub planned: &'a [(usize, Plan)],
}

/// What the executor could take on now. Plans beyond that wait for a while, or are dropped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Means {
    /// The bytes that the dataset's account could pay for.
    pub credit: u64,
    /// How many plans for further objects would soon get a connection.
    pub room: usize,
}

pub enum What<'a> {
    /// A GET has come for an object that the cache has never seen, and is about to ask the store.
    ///
    /// A plan to open the same object is not sent as a request of its own: it widens the client's.
    GetArrived(ByteRange),
    /// The same for a HEAD.
    HeadArrived,
    /// A HEAD had to wait for the store, and was answered.
    HeadAnswered,
    Read(Read),
    /// A client was told that there is no such object.
    Missing {
        is_head: bool,
    },
    /// A listing is about to be answered. The observation's name is the prefix.
    ListingArrived,
    /// A client got the first page of a listing. The observation's name is the prefix.
    Listed {
        query: &'a Query,
        page: &'a Listing,
        /// When the client asked for it.
        sent: Moment,
    },
    /// A table's log names these files of the dataset. The observation's name is that of the log's file.
    Named(&'a [Named]),
    /// A plan has ended.
    Found(&'a Finding),
}

impl What<'_> {
    /// The version whose parts are being read, if this is about one.
    pub fn version(&self) -> Option<u64> {
        match self {
            Self::Read(read) if read.is_worth_predicting => Some(read.version),
            Self::Found(
                Finding::Opened { version } | Finding::Index { version, .. } | Finding::Members { version, .. },
            ) => Some(*version),
            _ => None,
        }
    }
}

/// A client is being sent `span` of this version.
pub struct Read {
    pub version: u64,
    pub size: u64,
    pub span: Span,
    pub is_range: bool,
    /// The client did not have to wait for any of the bytes.
    pub was_cached: bool,
    /// The freshness rules would have let a prefetched copy answer this read without a round trip.
    pub allows_an_age: bool,
    /// More of this object is worth guessing at. That is not so if all of it is being read or is cached, or if a trace
    /// is ahead of the client: a trace knows what comes next, so guesses beside it would only waste bytes.
    pub is_worth_predicting: bool,
    /// The object's last byte is cached, or on its way.
    pub is_end_cached: bool,
}

impl Observation<'_> {
    pub fn format(&self) -> Format {
        self.profile.format_of(self.name)
    }

    pub fn reads_index(&self, read: &Read) -> bool {
        reads_index(self.format(), read)
    }

    /// The plan to open another object of this bucket, which has at most `size` bytes.
    pub fn open(&self, key: &str, size: u64, opening: Opening) -> Option<Plan> {
        let name = Name::new(self.name.bucket(), key).ok()?;
        Some(Plan::new(name, self.profile.fetch(opening, size)))
    }

    /// Like [`Self::open`], for the file at `position` in the same listing as this object.
    pub fn open_listed(&self, position: usize, opening: Opening) -> Option<Plan> {
        let set = &self.place?.set;
        let names = set.names.read();
        let (key, size) = names.get(position)?;
        let mut plan = self.open(key, size, opening)?;
        plan.size = Some(size);
        plan.listed_at = set.listed_at;
        Some(plan)
    }

    /// The length of a GET that has arrived for the end of a file with a footer.
    pub fn arriving_tail(&self) -> Option<u64> {
        arriving_tail(self.format(), self.what, self.place)
    }
}

pub fn arriving_tail(format: Format, what: &What<'_>, place: Option<&Place>) -> Option<u64> {
    if format != Format::Footer {
        return None;
    }
    match *what {
        What::GetArrived(ByteRange::Suffix(length)) => Some(length),
        // An engine that knows the size from a listing asks for a range up to the end.
        What::GetArrived(ByteRange::Between(first, last)) if last + 1 == place?.size => Some(last + 1 - first),
        _ => None,
    }
}

/// A read that ends where the file does, or just before a Parquet trailer, is a read of the footer.
pub fn reads_index(format: Format, read: &Read) -> bool {
    const PARQUET_TRAILER: u64 = 8;
    match format {
        Format::Footer | Format::Unknown => read.span.end + PARQUET_TRAILER >= read.size,
        Format::Tiled => read.span.start == 0,
        Format::Chunked | Format::Whole => false,
    }
}
