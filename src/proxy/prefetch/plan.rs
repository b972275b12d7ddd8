//! Plans, and what comes of them. Both are plain data, so a test can compare them.

use std::sync::Arc;

use super::format::layout::Layout;
use super::format::log::Named;
use crate::cache::Moment;
use crate::cache::span::Span;
use crate::s3::{ByteRange, Listing, Name, Query};

/// One thing that a predictor would like to have fetched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The object, or the bucket and prefix of a listing.
    pub name: Name,
    pub fetch: Fetch,
    /// When the client asked for the listing that named this object, if one did. The freshness rules count such a
    /// listing as the opening of the object, but the cache can note that only for names that it had at the time.
    pub listed_at: Moment,
    /// It fetches an index or a log. A client reads those first, so they may be paid for later.
    pub may_borrow: bool,
    /// The object's size, if a listing or a log has given it.
    pub size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fetch {
    /// Bytes of a version that has been found already.
    Bytes { version: u64, span: Span },
    /// Find the object's version, and fetch this range of it.
    Open(ByteRange),
    /// The same, for the end of a file where its footer or header is. It costs no credit.
    Tail(ByteRange),
    /// Fetch what is missing of this version's footer or header, and parse it.
    Index { version: u64 },
    /// Fetch these bytes of an HDF5 file, and search them for the addresses of groups' members.
    Members { version: u64, span: Span },
    /// Parse this version of a table's log file.
    Log { version: u64 },
    /// Find the object's version, or that there is no such object.
    Head,
    /// A listing that a client is expected to ask for.
    List(Query),
    /// The first page of names under the prefix, for a predictor's own use.
    Names,
}

impl Plan {
    pub fn new(name: Name, fetch: Fetch) -> Self {
        Self {
            name,
            fetch,
            listed_at: Moment::NEVER,
            may_borrow: false,
            size: None,
        }
    }

    pub fn bytes(name: &Name, version: u64, span: Span) -> Self {
        Self::new(name.clone(), Fetch::Bytes { version, span })
    }

    /// `u64::MAX` stands for a size that is not known.
    pub fn of_size(self, size: u64) -> Self {
        let size = Some(size).filter(|size| *size != u64::MAX);
        Self { size, ..self }
    }

    pub fn borrowing(self) -> Self {
        Self {
            may_borrow: true,
            ..self
        }
    }
}

/// What a plan found out. It is shown to the predictors, as a request is, and may lead to further plans.
#[derive(Debug)]
pub enum Finding {
    /// A plan has brought the part of this version that can be parsed: the end or start that has its index, or all of
    /// a log file.
    Opened { version: u64 },
    /// The result of [`Fetch::Index`]. It is `None` if the file has no index that we know.
    Index { version: u64, index: Option<Index> },
    /// The result of [`Fetch::Members`].
    Members { version: u64, addresses: Vec<u64> },
    /// The result of [`Fetch::Log`].
    Log(Vec<Named>),
    /// The object does not exist.
    Missing,
    /// The page that [`Fetch::List`] brought.
    Listing(Arc<Listing>),
    /// The page that [`Fetch::Names`] brought.
    Names(Arc<Listing>),
}

#[derive(Debug)]
pub struct Index {
    /// From its start to the end of the file. `None` for a header.
    pub footer_length: Option<u64>,
    /// A zip file has none.
    pub layout: Option<Arc<Layout>>,
    /// The parts of the index that lie among the data.
    pub scattered: Vec<Span>,
}
