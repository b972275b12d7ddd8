//! Sends one lookup, and puts its answer into the catalog.
//!
//! Readers share a lookup and any of them may leave, so the request is sent by a task of its own, a `Probe`. If the
//! answer has a body, the probe hands that to a fill.
//!
//! With a shared cache, the store is asked only for the version, and the fill gets the bytes from that cache. The
//! lookup's answer never waits for the shared cache, so neither do the readers who need only the version.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

use http::header::{RANGE, VIA};
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::time::Instant;

use super::download::Start;
use super::fill::{Fill, FillBudget};
use super::name_ref::NameRef;
use super::origin::{Bytestream, age_of, limit_age};
use super::pinned::PinnedVersion;
use super::shared_cache::EarlyGet;
use super::shared_range::SharedRange;
use super::tuning::MAX_ERROR_BODY;
use super::{ranges, records};
use crate::cache::base::budget::{Lease, Priority};
use crate::cache::base::span::{self, Span};
use crate::cache::base::time::Exchange;
use crate::cache::blocks::map::BlockMap;
use crate::cache::names::access::Access;
use crate::cache::names::lookup::{Answer, CachedHead, Confirmation, Lookup, LookupError, LookupKind, Refusal};
use crate::cache::names::record::SMALL;
use crate::cache::names::state::State;
use crate::s3::{ByteRange, Error, Head, Request, Response, Version, is_in_archive_class};

/// How a lookup is to be sent.
pub struct ProbeOptions {
    /// The oldest answer that a cache further up may give.
    pub max_age: Duration,
    /// Only for a HEAD, or a GET of the object's first stripe, which is then sent with no `Range`.
    pub with_checksums: bool,
    /// The store must get a GET, since a HEAD would not show the right to read.
    pub must_show_access: bool,
    pub is_prefetch: bool,
    /// A client's GET is waiting for the answer.
    pub is_for_a_get: bool,
    /// The `Via` headers of the client's request. They are passed on, so that a proxy can recognise a loop.
    pub via: Vec<HeaderValue>,
    /// Covers the request, and the fill that takes over its body.
    pub lease: Arc<Lease>,
}

pub fn spawn(name: &NameRef, lookup: Arc<Lookup>, options: ProbeOptions, shared_cache: Option<SharedRange>) {
    let probe = Probe {
        name: name.clone(),
        lookup,
        options,
        shared_cache,
    };
    tokio::spawn(async move {
        let answer = probe.ask().await;
        probe.finish(answer);
    });
}

struct Probe {
    name: NameRef,
    lookup: Arc<Lookup>,
    options: ProbeOptions,
    /// Set if the lookup's bytes are to come from there.
    shared_cache: Option<SharedRange>,
}

impl Probe {
    async fn ask(&self) -> Answer {
        let sent = Instant::now();
        let shared = self.shared_cache.as_ref();
        let early = shared.and_then(|shared| shared.get_early(&self.name, self.options.is_prefetch));
        let answer = self.ask_store(early).await;
        if let Some(shared) = shared
            && matches!(answer, Ok(_) | Err(LookupError::Refused(_)))
        {
            let head = answer.as_ref().ok().map(|answer| &answer.cached.head);
            shared.cache.note_lookup(self.name.name(), sent, head);
        }
        answer
    }

    async fn ask_store(&self, early: Option<EarlyGet>) -> Answer {
        let mut kind = &self.lookup.request;
        loop {
            let sending = self.name.requester.origin.upstream.send(self.request(kind));
            let response = sending.await.map_err(|failure| LookupError::Failed(failure.error))?;
            let status = response.status();
            let headers = response.headers();
            let exchange = self.exchange(headers);
            let is_get = !matches!(kind, LookupKind::Head);
            match status {
                StatusCode::OK | StatusCode::PARTIAL_CONTENT => match Version::of_reply(status, headers) {
                    Some((version, span)) => return self.learn(kind, (version, span), response, exchange, early),
                    None if !is_get => return Err(self.uncacheable(exchange)),
                    // Some stores answer a range of an empty object with a `Content-Range` that is not valid.
                    None => {}
                },
                StatusCode::RANGE_NOT_SATISFIABLE if is_get => {}
                _ => return Err(self.refused(response, exchange).await),
            }
            // The range selects nothing, so the GET did not name the version. A HEAD will.
            kind = &LookupKind::Head;
        }
    }

    fn request(&self, kind: &LookupKind) -> Request {
        let range = match kind {
            LookupKind::Head => None,
            LookupKind::OneByte => Some(ByteRange::Between(0, 0)),
            LookupKind::Bytes(range) => Some(*range),
        };
        let mut request = self.name.requester.object_request(&self.name.entry, range);
        if self.options.with_checksums {
            // A store sends no checksum with a range.
            request.headers.remove(RANGE);
            request
                .headers
                .insert("x-amz-checksum-mode", HeaderValue::from_static("ENABLED"));
        }
        limit_age(&mut request, self.options.max_age);
        request
            .headers
            .extend(self.options.via.iter().map(|hop| (VIA, hop.clone())));
        request.is_prefetch = self.options.is_prefetch;
        request
    }

    fn exchange(&self, reply: &HeaderMap) -> Exchange {
        let sent = self.lookup.sent;
        Exchange {
            sent,
            answered: self.name.cache().time.mark(),
            true_at: sent.before(age_of(reply, self.options.max_age)),
        }
    }

    /// Takes in an answer that names a version, and whose body holds `span` of it.
    fn learn(
        &self,
        kind: &LookupKind,
        (version, span): (Version, Span),
        response: Response,
        exchange: Exchange,
        early: Option<EarlyGet>,
    ) -> Answer {
        let (reply, body) = response.into_parts();
        let name = &self.name;
        let mut head = self.head(version, &reply.headers, exchange)?;
        let size = head.version.size;
        let wanted = match (kind, &self.shared_cache) {
            (LookupKind::Bytes(range), _) => ranges::taken_from_answer(*range, self.options.with_checksums, size),
            (_, Some(_)) => self.lookup.brings(size),
            (_, None) => None,
        };
        let early = early.filter(|_| self.shared_cache.as_ref().is_some_and(|it| it.cache.may_carry(&head)));
        let shown = if matches!(kind, LookupKind::Head) {
            Access::Head
        } else {
            Access::Bytes
        };
        let budget = self.fill_budget(wanted.as_ref().map_or(0, span::length));
        let directory = name.directory();
        let mut stream = Some(Bytestream { body, span, turn: 0 });

        let (cached, fill, may_read) = name.update(|state| {
            if !head.has_checksums
                && let Some(earlier) = state.last_head()
            {
                head.inherit_checksums(&earlier.head);
            }
            let blocks = self.blocks_of(state, &head, exchange);
            let cached = CachedHead::new(head, blocks, &name.tiers().memory.budget);
            let object = PinnedVersion {
                handle: name.clone(),
                cached: cached.clone(),
            };
            let may_read = state.found(&cached, &directory, shown, exchange);
            // The bytes are claimed under the lock, before any reader can learn the version, so none fetches them again.
            let fill = wanted.filter(|_| may_read).and_then(|wanted| {
                let start = match early {
                    Some(early) => Start::Early(early),
                    None if self.shared_cache.is_some() => Start::Request,
                    None => Start::Body(stream.take()?),
                };
                Fill::adopt(&object, &wanted, start, budget)
            });
            (cached, fill, may_read)
        });
        // Without a KMS key, a HEAD takes the same permission as the GET that it stands in for.
        if self.options.is_for_a_get && may_read && size > 0 && !cached.head.is_under_kms {
            directory.allow(exchange.true_at, None);
        }
        // A block in memory keeps its name in the catalog, so a small object needs no other hold unless its entry has
        // more to remember. Its record is left to the fill, which stores the head and the body together.
        let brings_small_object = fill.is_some() && size <= SMALL;
        if !brings_small_object || name.has_changed_outside() || name.tiers().disk.is_some() {
            name.retain();
        }
        if !brings_small_object {
            records::store(name, &cached.blocks, None);
        }
        // The new head was charged without asking for room, so the budget may be exceeded now.
        name.tiers().memory.evict(0);
        if let Some(stream) = stream
            && stream.span == (0..1)
            && shown == Access::Bytes
        {
            // Nobody wants the one byte, but the connection can be used again only once it has been read.
            tokio::spawn(stream.body.read_all(1));
        }
        Ok(Confirmation {
            may_read,
            brought: fill.as_ref().map_or(0..0, Fill::span),
            has_body: self.shared_cache.is_none(),
            interest: fill.map(|fill| Arc::new(fill.launch())),
            ..confirmation(&cached, &reply.headers, exchange)
        })
    }

    fn head(&self, version: Version, reply: &HeaderMap, exchange: Exchange) -> Result<Head, LookupError> {
        static SAID: Once = Once::new();
        self.note_class(is_in_archive_class(reply));
        let head = Head::new(version, reply, exchange.sent.since(exchange.true_at));
        let mut head = head.ok_or_else(|| self.uncacheable(exchange))?;
        if head.is_no_store && !self.name.limits().ignore_no_store {
            SAID.call_once(|| {
                tracing::info!(
                    name = ?self.name.name(),
                    "not caching objects that the store marks no-store; a rule with ignore_no_store = true would"
                );
            });
            return Err(self.uncacheable(exchange));
        }
        if self.options.with_checksums {
            head.add_checksums(reply);
        }
        Ok(head)
    }

    /// The block map for the version of `head`. If the answer is certainly the newest, this map replaces the name's
    /// current one. An answer that may have been overtaken gets a map that only its own readers use.
    fn blocks_of(&self, state: &mut State, head: &Head, exchange: Exchange) -> Arc<BlockMap> {
        let id = self.name.address().content_id(&head.version);
        let is_newer = state.is_superseded_by(exchange, Some(head));
        let blocks = match state.blocks() {
            Some(blocks) if blocks.id == id => blocks.clone(),
            current => {
                let holder = Arc::downgrade(&self.name.entry);
                let blocks = BlockMap::new(id, head.version.size, holder);
                if is_newer || current.is_none() {
                    state.replace_blocks(Some(blocks.clone()));
                } else {
                    blocks.retire();
                }
                blocks
            }
        };
        if self.name.cache().keeps_off_disk(head) {
            blocks.is_memory_only.store(true, Relaxed);
        }
        if is_newer && let Some(disk) = &self.name.tiers().disk {
            disk.forget_name(id.name, Some(id));
        }
        blocks
    }

    fn note_class(&self, is_archived: bool) {
        // An old version may be in another storage class than the current one.
        if self.name.entry.version_id.is_none() {
            self.name.cache().archived.note(self.name.name(), is_archived);
        }
    }

    fn fill_budget(&self, bytes: u64) -> FillBudget {
        let mut budget = FillBudget::for_reader(self.options.lease.clone());
        if self.options.is_prefetch && bytes > 0 {
            budget.priority = Priority::Prefetch;
            budget.blocks = self.name.tiers().admission.try_lease(Priority::Prefetch, bytes);
        }
        budget
    }

    fn uncacheable(&self, exchange: Exchange) -> LookupError {
        self.name.update(|state| {
            self.name.retire_bytes(state, Some(exchange));
            state.uncacheable(exchange.answered);
        });
        self.name.retain();
        LookupError::Uncacheable
    }

    async fn refused(&self, response: Response, exchange: Exchange) -> LookupError {
        let (reply, body) = response.into_parts();
        let status = reply.status;
        let is_denial = status.is_client_error() && !matches!(status.as_u16(), 404 | 408 | 429);
        if is_denial {
            self.name.refused();
        }
        // Copied, since a reply's values keep its connection's buffer alive.
        let copy =
            |(name, value): (&http::HeaderName, &HeaderValue)| Some((name.clone(), value.as_bytes().try_into().ok()?));
        let refusal = body.read_all(MAX_ERROR_BODY).await.ok().map(|body| {
            let mut refusal = http::Response::new(body);
            *refusal.status_mut() = status;
            *refusal.headers_mut() = reply.headers.iter().filter_map(copy).collect();
            Arc::new(refusal)
        });
        if is_denial
            && let Some(refusal) = &refusal
            && Error::from_reply(status, refusal.body()).code == "InvalidObjectState"
        {
            self.note_class(true);
        }
        if status == StatusCode::NOT_FOUND {
            self.missing(refusal.clone(), exchange);
        }
        refusal.map_or_else(
            || LookupError::Failed(Error::from_reply(status, &[])),
            LookupError::Refused,
        )
    }

    /// Takes in a 404. The reply is kept only if the rules could ever let it be served.
    fn missing(&self, reply: Option<Refusal>, exchange: Exchange) {
        let limits = self.name.limits();
        let may_be_served = !limits.list_max_age.is_zero() || !limits.list_stale_if_error.is_zero();
        let mut directory = None;
        if may_be_served && self.name.entry.version_id.is_none() {
            directory = Some(self.name.directory());
        }
        self.name.update(|state| {
            self.name.retire_bytes(state, Some(exchange));
            state.missing(reply.zip(directory.as_ref()), exchange);
        });
        if directory.is_some() {
            self.name.retain();
        }
    }

    fn finish(&self, answer: Answer) {
        self.name.entry.update(|state| {
            state.lookup_ended(&self.lookup);
            self.lookup.answer.send_replace(Some(answer));
        });
    }
}

/// A shutdown drops the probe's task. The readers who wait for the lookup must still get an answer.
impl Drop for Probe {
    fn drop(&mut self) {
        if self.lookup.answer.borrow().is_none() {
            self.finish(Err(LookupError::Failed(Error::unavailable(
                "The proxy is shutting down.",
            ))));
        }
    }
}

fn confirmation(cached: &Arc<CachedHead>, reply: &HeaderMap, exchange: Exchange) -> Confirmation {
    Confirmation {
        cached: cached.clone(),
        true_at: exchange.true_at,
        may_read: true,
        brought: 0..0,
        has_body: false,
        interest: None,
        request_id: reply
            .get("x-amz-request-id")
            .and_then(|id| HeaderValue::from_bytes(id.as_bytes()).ok()),
    }
}
