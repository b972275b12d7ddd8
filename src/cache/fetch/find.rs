//! Finds which version a name has, for a read that `fresh.rs` could not answer from the catalog.
//!
//! The aim is one round trip at most for each reader, and few requests for a crowd of readers. A *lookup* is a request
//! that asks the store for the version. Where the reader lacks bytes, the lookup is a GET of those bytes, so learning
//! the version costs nothing extra. Otherwise it is a HEAD, or a GET of one byte if the right to read must be shown.
//! The store may answer each identity differently, so answers are kept and shared only among readers with the same
//! *terms*: the upstream identity, and the headers that affect access, such as who pays.
//!
//! [`find`] first tries what needs no lookup of its own: the name's record on disk (`records.rs`), a page of a listing
//! (`bulk.rs`), and another reader's check of the same directory. Then it loops. [`Search::next_step`] looks at the
//! name's state under its lock and picks a [`Step`], and [`Search::until_found`] carries the step out with the lock
//! released. `sharing.rs` says whose lookup a reader may share, `ranges.rs` which bytes a lookup asks for, and
//! `probe.rs` sends the lookup and puts its answer into the catalog.
//!
//! For example, the store answers in 30 ms, range reads may rely on a version for 10 s, and the object is unknown:
//!
//! | At | Request | Steps |
//! |---|---|---|
//! | 0 ms | A reads 7 to 9 MiB | `Admit`, then `Send`: GETs of 7 to 8 MiB and of 8 to 9 MiB, side by side. |
//! | 5 ms | B reads 7 to 8 MiB | `Share`: A's first GET brings those bytes, and 5 ms is well within 10 s. |
//! | 10 ms | C sends a HEAD | C allows no age, and the GETs were sent before C came. `Admit`, then `Send`. |
//! | 30 ms | | The GETs are answered. A and B have their version, and fills read the bodies (`fill.rs`). |
//! | 40 ms | | C's HEAD is answered. |
//! | 2 s | D reads 20 to 21 MiB | `Known`: the version is 2 s old. D's `Reader` fetches the bytes with `If-Match`. |
//!
//! A's two GETs cannot mix versions. Each is a lookup of its own, whose bytes are filed under the ETag of its own
//! answer, and A reads only the version that the first answer named. If the object was replaced between the two, A
//! finds no second stripe under that version, asks for it with `If-Match`, and fails as any read of a changed object.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use super::found::{Found, reader_memory};
use super::name_ref::NameRef;
use super::options::LookupOptions;
use super::pinned::PinnedVersion;
use super::probe::ProbeOptions;
use super::ranges::{self, LookupRanges};
use super::register::Registered;
use super::sharing::{Needs, Setback};
use super::tuning::{LOOKUP_MEMORY, MAX_LOOKUPS, MAX_REVALIDATIONS, PREFETCH_TIMEOUT, REFRESH_AFTER_DIVISOR};
use super::{bulk, fill, records};
use crate::cache::base::budget::{Lease, Priority};
use crate::cache::base::span::{self, Span};
use crate::cache::base::time::Moment;
use crate::cache::names::lookup::{CachedHead, Confirmation, Lookup, LookupError, LookupKind, Refusal};
use crate::cache::names::state::State;
use crate::s3::ByteRange;

/// The version of `name`, or the answer that came instead of one.
pub async fn find(name: &NameRef, options: &LookupOptions<'_>) -> Result<Found, LookupError> {
    let arrived = name.cache().time.mark();
    records::restore(name).await;
    let mut is_likely_overwritten = false;
    if options.revalidates_in_bulk() && has_expired(name, options, arrived) {
        bulk::confirm_by_page(name, options.max_age);
        is_likely_overwritten = bulk::is_likely_overwritten(name);
        if !is_likely_overwritten && has_expired(name, options, arrived) {
            bulk::note_revalidation(name, options.max_age);
        }
    }
    // If this reader is the one who checks the directory, it holds the directory's lock until the search has ended.
    let _directory_lock = check_directory_once(name, options, arrived).await;
    let search = Search {
        name,
        needs: Needs {
            options,
            terms: name.terms(),
            arrived,
            setbacks: Vec::new(),
        },
        lease: None,
        second_lease: None,
        second_lookup: None,
        has_waited: false,
        is_likely_overwritten,
    };
    search.until_found().await
}

/// Whether a version is known on the reader's terms, but will not do without a new confirmation.
fn has_expired(name: &NameRef, options: &LookupOptions<'_>, now: Moment) -> bool {
    let state = name.entry.read();
    let validity = state.validity(name.terms(), options.access());
    validity.is_some_and(|validity| !options.is_version_met(&validity, now))
}

/// After an idle spell, many objects of a directory may have a valid version and lack only a recent proof that they
/// may be read. A read of any one of them is that proof for all. So the first reader gets the directory's lock, and
/// holds it during its lookup. The others wait here for the lock's release, and then usually need no request.
async fn check_directory_once(name: &NameRef, options: &LookupOptions<'_>, now: Moment) -> Option<OwnedMutexGuard<()>> {
    let lock = {
        let state = name.entry.read();
        let validity = state.validity(name.terms(), options.access())?;
        let lacks_only_access = options.is_version_met(&validity, now) && !options.is_access_met(&validity, now);
        let another_read_would_do = state.is_vouched_for(name.terms()) && !options.limits.access_max_age.is_zero();
        if !lacks_only_access || !another_read_would_do {
            return None;
        }
        validity.directory.checking.clone()
    };
    if let Ok(guard) = lock.clone().try_lock_owned() {
        return Some(guard);
    }
    // Another reader is checking. Getting the lock is only a way to wait until that reader has finished.
    drop(lock.lock().await);
    None
}

/// One reader's way to a version.
struct Search<'a> {
    name: &'a NameRef,
    needs: Needs<'a>,
    /// The reader's memory, once it has been admitted. It covers the reader's lookup too.
    lease: Option<Arc<Lease>>,
    /// Memory for a lookup of the read's second stripe, and that lookup once it has been sent.
    second_lease: Option<Arc<Lease>>,
    second_lookup: Option<Arc<Lookup>>,
    /// Whether the reader has waited for any lookup, its own or another's.
    has_waited: bool,
    /// The cached bytes are probably of no use, so the reader's first lookup asks for new ones.
    is_likely_overwritten: bool,
}

/// What a reader does next.
enum Step {
    /// The catalog's version will do. It was current at this moment.
    Known(Arc<CachedHead>, Moment),
    /// The catalog has a 404 that is young enough.
    Missing(Refusal),
    /// The reader has to send a lookup, and needs memory first. The state may change during that wait, so the next
    /// step is chosen anew.
    Admit { bytes: u64, second_stripe: Option<Span> },
    /// Send the reader's own lookup and wait for its answer. The second stripe's lookup is only sent.
    Send {
        first: Registered,
        second: Option<Registered>,
    },
    /// Wait for the answer to another reader's lookup.
    Share(Arc<Lookup>),
    /// Wait for one of these lookups to end, and choose anew. None of them can be shared, but too many are under way,
    /// or the answer is likely to make the reader's own lookup needless.
    Queue(Vec<Arc<Lookup>>),
}

impl Search<'_> {
    async fn until_found(mut self) -> Result<Found, LookupError> {
        let name = self.name;
        loop {
            let lookup = match name.entry.update(|state| self.next_step(state)) {
                Step::Known(cached, true_at) => {
                    name.retain();
                    return Ok(self.found_without_lookup(cached, true_at));
                }
                Step::Missing(refusal) => {
                    name.retain();
                    return Err(LookupError::Missing(refusal));
                }
                Step::Admit { bytes, second_stripe } => {
                    self.lease = Some(self.admit(bytes).await?.into());
                    self.second_lease = second_stripe.and_then(|stripe| self.spare_memory_for(&stripe));
                    continue;
                }
                Step::Queue(lookups) => {
                    self.has_waited = true;
                    wait_for_any(&lookups).await?;
                    continue;
                }
                Step::Send { first, second } => {
                    let first = first.send(name);
                    if let Some(second) = second {
                        self.second_lookup = Some(second.send(name));
                    }
                    first
                }
                Step::Share(lookup) => lookup,
            };
            self.has_waited = true;
            match lookup.answer().await {
                Ok(answer) if answer.may_read || self.needs.options.range.is_none() => return Ok(self.found(answer)),
                // Even a GET did not show the right to read, so the read is left to the store.
                Ok(_) if self.needs.has_had(Setback::ReadAccessNotShown) => return Err(LookupError::Uncacheable),
                Ok(_) => self.needs.setbacks.push(Setback::ReadAccessNotShown),
                Err(error) => {
                    let may_ask_again = self.needs.note_failure(&lookup, &error);
                    if !may_ask_again {
                        return Err(error);
                    }
                }
            }
            // The answer did not do for this reader, who goes round again and avoids the setbacks noted so far.
        }
    }

    /// Runs under the name's lock, so that no two readers decide to send a lookup for the same bytes.
    fn next_step(&self, state: &mut State) -> Step {
        let Needs {
            options,
            terms,
            arrived,
            ..
        } = self.needs;

        // 1. The catalog may have the answer. It must vouch both for the version and for the right to read.
        let mut must_show_access = self.needs.has_had(Setback::ReadAccessNotShown);
        if let Some(validity) = state.validity(terms, options.access())
            && options.is_version_met(&validity, arrived)
        {
            if options.is_access_met(&validity, arrived) {
                return Step::Known(validity.cached.clone(), validity.confirmed);
            }
            // A GET renews the right to read for the whole directory. So it is preferred to a HEAD, unless a GET has
            // just been refused, or the reader needs checksums, which a GET of one byte does not bring.
            must_show_access = !self.needs.has_had(Setback::StricterRequestRefused) && !options.needs_checksums();
        }
        if let Some((refusal, true_at)) = state.not_found(terms) {
            // The 404 of a HEAD has no error document, which a GET must be given.
            let is_complete = options.range.is_none() || !refusal.body().is_empty();
            if is_complete && true_at >= arrived.before(options.missing_max_age) {
                return Step::Missing(refusal.clone());
            }
        }

        // 2. Decide what the reader's own lookup would be.
        let missing = self.missing_bytes(state);
        let kind = match &missing {
            Some(ranges) => LookupKind::Bytes(ranges.first),
            None if must_show_access || options.range.is_some() && state.needs_get(terms) => LookupKind::OneByte,
            // A conditional GET would not do: its 304 does not show that a tag or a legal hold was set.
            None => LookupKind::Head,
        };

        // 3. Another reader's lookup may do instead. A reader whose bytes no lookup is bringing prefers to send its
        // own, because sharing would bring only the version, and the bytes would take a second round trip. Lookups on
        // other terms do not count towards the bound, so that one identity's slow requests hold up no other's.
        let peers = || state.lookups().filter(|lookup| lookup.terms == *terms);
        let most_peers = if missing.is_some() {
            MAX_LOOKUPS
        } else {
            MAX_REVALIDATIONS
        };
        let is_full = peers().count() >= most_peers;
        match self.needs.best_to_share(state, &kind) {
            Some(shared) if missing.is_none() || is_full => return Step::Share(shared.clone()),
            None if is_full => return Step::Queue(peers().cloned().collect()),
            _ => {}
        }
        if missing.is_none()
            && !self.has_waited
            && let Some(promising) = self.needs.overtaken_by_a_listing(state, &kind)
        {
            return Step::Queue(vec![promising.clone()]);
        }

        // 4. Send it. Admission comes first, so that a reader who is turned away has cost the store nothing.
        let second_stripe = missing.and_then(|ranges| ranges.second);
        let Some(lease) = &self.lease else {
            let size = state.blocks().map_or(u64::MAX, |blocks| blocks.size);
            let read = options.range.map(|range| range.resolve(size).unwrap_or_default());
            let bytes = LOOKUP_MEMORY + read.as_ref().map_or(0, reader_memory);
            return Step::Admit { bytes, second_stripe };
        };
        let first = self.register(state, kind, must_show_access, lease);
        let mut second = None;
        if let Some(stripe) = second_stripe
            && let Some(lease) = &self.second_lease
        {
            let kind = LookupKind::Bytes(ByteRange::of(&stripe));
            second = Some(self.register(state, kind, must_show_access, lease));
        }
        Step::Send { first, second }
    }

    /// The bytes for the reader's lookup to bring. `None` if the reader wants none, if they are cached, or if any lookup
    /// under way may bring some of them. The `Reader` then fetches whatever is still missing.
    fn missing_bytes(&self, state: &State) -> Option<LookupRanges> {
        let read = self.needs.options.range?;
        let tiers = self.name.tiers();
        let size = state.blocks().map(|blocks| blocks.size);
        if state.lookups().any(|lookup| lookup.may_bring(read, size)) {
            return None;
        }
        if self.is_likely_overwritten && !self.has_waited {
            return Some(ranges::for_unknown_object(read));
        }
        if let Some(blocks) = state.blocks() {
            return ranges::for_known_object(read, blocks.size, |span| tiers.gaps(blocks, span));
        }
        // The disk may hold bytes of an object whose head has been forgotten. A GET would download them again.
        let start = match read {
            ByteRange::Between(first, _) | ByteRange::From(first) => Some(first),
            ByteRange::Suffix(_) => None,
        };
        if let Some(disk) = &tiers.disk
            && disk.has_name(self.name.address().name_key(), start)
        {
            return None;
        }
        Some(ranges::for_unknown_object(read))
    }

    fn register(&self, state: &mut State, kind: LookupKind, must_show_access: bool, lease: &Arc<Lease>) -> Registered {
        let options = self.needs.options;
        let can_bring_checksums = match kind {
            LookupKind::Head => true,
            LookupKind::Bytes(range) => ranges::can_bring_checksums(range),
            LookupKind::OneByte => false,
        };
        // The upstream may be another cache. Only the store itself can show the right to read; any other answer may
        // be old, as long as it is not yet due for a refresh.
        let max_age = if must_show_access {
            Duration::ZERO
        } else {
            options.max_age.min(options.limits.access_max_age) / REFRESH_AFTER_DIVISOR
        };
        let probe = ProbeOptions {
            max_age,
            with_checksums: options.wants_checksums && can_bring_checksums,
            must_show_access,
            is_prefetch: options.is_prefetch,
            is_for_a_get: options.range.is_some() && !options.is_prefetch,
            via: options.via.to_vec(),
            lease: lease.clone(),
        };
        Registered::new(self.name, state, kind, probe)
    }

    async fn admit(&self, bytes: u64) -> Result<Lease, LookupError> {
        let lease = if self.needs.options.is_prefetch {
            let leasing = self.name.tiers().admission.lease(Priority::Prefetch, bytes);
            timeout(PREFETCH_TIMEOUT, leasing).await.ok()
        } else {
            self.name.cache().admit(bytes, self.name.caller()).await.ok()
        };
        lease.ok_or(LookupError::Overloaded)
    }

    /// A second stripe is read-ahead, so it is fetched now only if memory is free. Otherwise the `Reader` fetches it.
    fn spare_memory_for(&self, stripe: &Span) -> Option<Arc<Lease>> {
        let priority = if self.needs.options.is_prefetch {
            Priority::Prefetch
        } else {
            Priority::ReadAhead
        };
        let bytes = LOOKUP_MEMORY + fill::weight(span::length(stripe));
        self.name.tiers().admission.try_lease(priority, bytes).map(Arc::new)
    }

    fn found_without_lookup(self, cached: Arc<CachedHead>, true_at: Moment) -> Found {
        self.found(Confirmation {
            cached,
            true_at,
            may_read: true,
            brought: 0..0,
            has_body: false,
            interest: None,
            request_id: None,
        })
    }

    fn found(self, answer: Confirmation) -> Found {
        let object = PinnedVersion {
            handle: self.name.clone(),
            cached: answer.cached,
        };
        let mut brought = answer.brought;
        if let Some(second) = self
            .second_lookup
            .as_ref()
            .and_then(|lookup| lookup.brings(object.size()))
            && second.start == brought.end
        {
            brought.end = second.end;
        }
        let is_since_arrival = answer.true_at > self.needs.arrived;
        let age = if is_since_arrival {
            Duration::ZERO
        } else {
            self.name.cache().time.now().since(answer.true_at)
        };
        Found {
            object,
            age,
            is_current: is_since_arrival && self.has_waited,
            asked: self.has_waited,
            brought,
            has_body: answer.has_body,
            request_id: answer.request_id,
            interest: answer.interest,
            second_lookup: self.second_lookup,
            lease: self.lease,
        }
    }
}

/// Waits until one of `lookups` has ended. If a client's lookup could not reach the store despite its retries, the
/// waiting reader fails with it: otherwise each reader in the queue would wait for a timeout of its own, in turn.
async fn wait_for_any(lookups: &[Arc<Lookup>]) -> Result<(), LookupError> {
    let (answer, index, _) = select_all(lookups.iter().map(|lookup| Box::pin(lookup.answer()))).await;
    match answer {
        Err(unreachable @ LookupError::Failed(_)) if !lookups[index].is_prefetch => Err(unreachable),
        _ => Ok(()),
    }
}
