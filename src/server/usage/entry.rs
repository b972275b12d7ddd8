//! What the ledger makes of an event: why the request waited, and what its answer shows about its directory.

use std::sync::Arc;

use http::StatusCode;
use prometheus::{Counter, IntCounter};

use super::cause::Cause;
use super::clock::Waited;
use super::finding::Finding;
use super::versions::{Seen, Versions};
use crate::metrics::Metrics;
use crate::proxy::{Answer, Asked, Event, Outcome};
use crate::s3::Name;

/// The series of one key in `auth.keys`, resolved once.
pub struct KeyCounters {
    pub(super) name: String,
    pub(super) requests: IntCounter,
    pub(super) sent_bytes: IntCounter,
    pub(super) wait_seconds: Counter,
}

impl KeyCounters {
    pub fn new(name: &str, metrics: &Metrics) -> Self {
        // Savings are differences, so both series must exist from the start.
        metrics.key_upstream_requests.with_label_values(&[name]);
        metrics.key_upstream_bytes.with_label_values(&[name]);
        Self {
            name: name.to_owned(),
            requests: metrics.key_requests.with_label_values(&[name]),
            sent_bytes: metrics.key_sent_bytes.with_label_values(&[name]),
            wait_seconds: metrics.key_wait_seconds.with_label_values(&[name]),
        }
    }
}

/// An answered request. Booking it takes out its numbers and its finding, so a long body can be booked in steps.
pub(super) struct Entry {
    pub name: Name,
    pub key: Option<Arc<KeyCounters>>,
    /// `None` if the request did not wait for the upstream.
    pub cause: Option<Cause>,
    pub content: Content,
    pub requests: u64,
    pub bytes: u64,
    pub waited: Waited,
    pub lesson: Lesson,
}

/// What the body of an answer is.
#[derive(Clone, Copy)]
pub(super) enum Content {
    Object,
    /// A listing, or the like.
    Document,
    /// Its bytes count as no saving.
    Error,
}

/// What one answer of the store shows about whether a longer age would be safe, and what it would save.
#[derive(Default)]
pub(super) struct Lesson {
    pub seen: Seen,
    pub finding: Finding,
    pub has_changed: bool,
    pub has_new_names: bool,
    pub is_write: bool,
    pub is_contested_write: bool,
    pub has_no_store: bool,
}

impl Lesson {
    /// `note_change` is called with each listed object that has changed since it was read. Such an object may lie in
    /// a directory below the listing's own.
    pub fn of(event: &Event, status: StatusCode, versions: &Versions, note_change: impl Fn(&Name)) -> Self {
        // These answers come from the cache, so they say nothing new about the store.
        if matches!(event.outcome, Outcome::Hit | Outcome::Stale) {
            return Self::default();
        }
        let name = &event.name;
        let evidence = &event.evidence;
        let mut seen = Seen::First;
        let mut finding = Finding::Nothing;
        match (&event.asked, &event.answer) {
            (Asked::Head | Asked::Get(_), _) => {
                if status.is_success() || status == StatusCode::NOT_FOUND {
                    seen = versions.observe_object(name, evidence.etag.as_deref());
                }
                finding = Finding::of_read(name, status, evidence.size);
            }
            (Asked::List(query), Answer::Listing { page, .. }) => {
                seen = versions.observe_listing(name, query, page);
                if seen == Seen::Changed {
                    // Whether an object that was read has changed too is told by `changed_objects`.
                    seen = Seen::Appeared;
                }
                if seen != Seen::Same {
                    versions.changed_objects(page).for_each(note_change);
                    finding = Finding::of_listing(name.as_str(), page);
                }
            }
            (Asked::List(_), _) => finding = Finding::of_failure(status),
            (Asked::Version | Asked::Other, _) => {}
        }
        Self {
            seen,
            finding,
            has_changed: seen == Seen::Changed || evidence.has_changed_outside,
            has_new_names: seen == Seen::Appeared,
            has_no_store: evidence.is_no_store,
            ..Self::default()
        }
    }
}
