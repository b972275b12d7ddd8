//! The result of a search for a name's version.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

use super::pinned::PinnedVersion;
use super::tuning::READER_MEMORY;
use crate::cache::base::budget::Lease;
use crate::cache::base::span::{self, GRAIN, Span};
use crate::cache::blocks::pending::Interest;
use crate::cache::names::lookup::Lookup;

pub struct Found {
    pub object: PinnedVersion,
    /// How long ago the version was known to be current.
    pub age: Duration,
    /// The upstream confirmed the version in answer to a request that was sent after this reader came.
    pub is_current: bool,
    /// Whether this reader waited for the upstream.
    pub asked: bool,
    /// The object's bytes that the lookup is bringing.
    pub brought: Span,
    /// The store has begun to send those bytes.
    pub has_body: bool,
    pub request_id: Option<HeaderValue>,
    /// Keeps the lookup's fill going until the reader takes over.
    pub(super) interest: Option<Arc<Interest>>,
    /// The lookup for the read's second stripe. Its answer holds the interest in its fill, so it has to be kept.
    pub(super) second_lookup: Option<Arc<Lookup>>,
    /// The reader's memory, if the reader was admitted in order to send a lookup.
    pub(super) lease: Option<Arc<Lease>>,
}

impl Found {
    pub(super) fn in_catalog(object: PinnedVersion, age: Duration) -> Self {
        Self {
            object,
            age,
            is_current: false,
            asked: false,
            brought: 0..0,
            has_body: false,
            request_id: None,
            interest: None,
            second_lookup: None,
            lease: None,
        }
    }
}

/// The memory that a reader of `span` is admitted with.
pub fn reader_memory(span: &Span) -> u64 {
    span::length(span)
        .saturating_add(GRAIN)
        .saturating_mul(2)
        .min(READER_MEMORY)
}
