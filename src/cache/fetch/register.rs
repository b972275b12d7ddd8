//! Enters a lookup in the name's state, and decides what the store is asked. `probe.rs` then sends it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::name_ref::NameRef;
use super::probe::{self, ProbeOptions};
use super::shared_range::SharedRange;
use crate::cache::base::time::Moment;
use crate::cache::names::lookup::{Lookup, LookupKind};
use crate::cache::names::state::State;

/// A lookup that is entered in the name's state and has yet to be sent. Other readers may be waiting for it already, so
/// the caller must [`send`](Self::send) it with no `await` in between.
#[must_use]
pub struct Registered {
    pub lookup: Arc<Lookup>,
    options: ProbeOptions,
    shared_cache: Option<SharedRange>,
}

impl Registered {
    pub fn new(name: &NameRef, state: &mut State, kind: LookupKind, mut options: ProbeOptions) -> Self {
        let sent = name.cache().time.mark();
        if options.max_age.as_secs() > 0 {
            options.max_age = options.max_age.min(quiet_for(name, state, sent));
        }
        // `Cache-Control` takes whole seconds.
        options.max_age = Duration::from_secs(options.max_age.as_secs());
        let shared_cache = SharedRange::of(name, state, &kind);
        let request = match &shared_cache {
            None => kind.clone(),
            Some(shared)
                if options.must_show_access
                    || state.needs_get(name.terms())
                    || shared.cache.prefers_a_get(name.name()) =>
            {
                options.with_checksums = false;
                LookupKind::OneByte
            }
            Some(_) => LookupKind::Head,
        };
        let lookup = Arc::new(Lookup {
            kind,
            request,
            terms: name.terms().clone(),
            sent,
            oldest: sent.before(options.max_age),
            with_checksums: options.with_checksums,
            is_prefetch: options.is_prefetch,
            answer: watch::Sender::new(None),
        });
        state.lookup_sent(lookup.clone());
        Self {
            lookup,
            options,
            shared_cache,
        }
    }

    /// Call this with the state's lock released. A runtime that is shutting down drops the new task at once, and
    /// dropping a `Probe` takes that lock.
    pub fn send(self, name: &NameRef) -> Arc<Lookup> {
        probe::spawn(name, self.lookup.clone(), self.options, self.shared_cache);
        self.lookup
    }
}

/// The time since the last write, change or refusal that this proxy knows of for the name. A cache further up may
/// not give an answer older than that, since it could be from before the event.
fn quiet_for(name: &NameRef, state: &State, now: Moment) -> Duration {
    let Some(written) = state.quiet_since(now) else {
        return Duration::ZERO;
    };
    let mut last_event = Moment::OPENED.max(written);
    last_event.advance(state.barrier_for_any_version());
    last_event.advance(state.refused_at(name.terms()));
    if state.last_head().is_none() {
        last_event.advance(name.cache().catalog.fences().last_listing(name.name()).shown);
    }
    now.since(last_event)
}
