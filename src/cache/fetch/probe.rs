//! One look-up's request, and what its answer does to the catalog. It runs as a task, since readers share it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AGE, ETAG, IF_NONE_MATCH, VIA};
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::sync::watch;

use crate::cache::NameRef;
use crate::cache::base::budget::{Lease, Use};
use crate::cache::base::span::{self, Span};
use crate::cache::base::time::Moment;
use crate::cache::fetch::fill::{self, Fill, FillBudget};
use crate::cache::fetch::lookup::{Lookup, LookupOptions};
use crate::cache::fetch::origin::{Bytestream, MAX_ERROR_BODY, limit_age};
use crate::cache::names::state::{CachedHead, Exchange, State};
use crate::s3::{self, ByteRange, Error, Head, Response, Version};

#[derive(Clone, Debug)]
pub enum LookupKind {
    Head,
    Bytes(ByteRange),
    /// These bytes, unless the object is still this version.
    IfChanged(Arc<CachedHead>, ByteRange),
}

#[derive(Clone, Debug)]
pub enum Answer {
    Version {
        known: Arc<CachedHead>,
        true_at: Moment,
        brought: Span,
        request_id: Option<HeaderValue>,
    },
    /// The object is there, but may not be kept or has nothing to key it by.
    Uncacheable,
    /// The upstream's own error. One that answered a HEAD has no body.
    Refused(Arc<http::Response<Bytes>>),
    Failed(Error),
    /// The proxy is too full to ask.
    NoRoom,
}

pub struct Probe {
    handle: NameRef,
    lookup: Arc<Lookup>,
    is_prefetch: bool,
    via: Vec<HeaderValue>,
    /// What a cache further up is allowed.
    max_age: Duration,
    _lease: Lease,
}

impl Probe {
    pub fn launch(
        handle: &NameRef,
        state: &mut State,
        question: LookupKind,
        want: LookupOptions<'_>,
        lease: Lease,
    ) -> Arc<Lookup> {
        let sent = handle.cache.time.mark();
        let listed = if state.known.is_none() {
            *handle.cache.last_listing.lock()
        } else {
            Moment::default()
        };
        let unchanged_for = if state.trusts(sent) {
            sent.since(state.writes.changed.max(listed))
        } else {
            Duration::ZERO
        };
        let max_age = Duration::from_secs((want.max_age / 2).min(unchanged_for).as_secs());
        let range = match &question {
            LookupKind::Head => None,
            LookupKind::Bytes(range) | LookupKind::IfChanged(_, range) => Some(*range),
        };
        let (terms, answer) = (handle.terms.clone(), watch::Sender::new(None));
        let is_conditional = matches!(question, LookupKind::IfChanged(..));
        let lookup = Arc::new(Lookup {
            is_conditional,
            sent,
            oldest: sent.before(max_age),
            terms,
            range,
            answer,
        });
        state.lookups.push(lookup.clone());
        let (is_prefetch, via) = (want.is_prefetch, want.via.to_vec());
        let probe = Self {
            handle: handle.clone(),
            lookup: lookup.clone(),
            is_prefetch,
            via,
            max_age,
            _lease: lease,
        };
        tokio::spawn(async move {
            let answer = probe.ask(question).await;
            probe.finish(answer);
        });
        lookup
    }

    async fn ask(&self, mut question: LookupKind) -> Answer {
        loop {
            let range = self.lookup.range.filter(|_| !matches!(question, LookupKind::Head));
            let mut request = self.handle.terms.request(&self.handle.entry.name, range);
            limit_age(&mut request, self.max_age);
            request.headers.extend(self.via.iter().map(|hop| (VIA, hop.clone())));
            if let LookupKind::IfChanged(known, _) = &question {
                request
                    .headers
                    .extend(known.head.get(&ETAG).map(|etag| (IF_NONE_MATCH, etag.clone())));
            }
            let response = match self.handle.origin.upstream.send(request).await {
                Ok(response) => response,
                Err(failure) => return Answer::Failed(failure.error),
            };
            let (status, headers) = (response.status(), response.headers());
            let exchange = self.exchange(headers);
            match (status, &question) {
                (StatusCode::NOT_MODIFIED, LookupKind::IfChanged(known, _)) if known.head.agrees_with(headers) => {
                    self.handle.entry.state.write().record(known, exchange);
                    let (known, request_id) = (known.clone(), request_id(headers));
                    return Answer::Version {
                        known,
                        true_at: exchange.true_at,
                        brought: 0..0,
                        request_id,
                    };
                }
                (StatusCode::OK | StatusCode::PARTIAL_CONTENT, _) => match Version::of_reply(status, headers) {
                    Some((version, span)) => return self.learn(version, span, range, response, exchange),
                    None if range.is_none() => return self.uncacheable(exchange),
                    // Stores disagree about ranges of an empty object.
                    None => {}
                },
                (StatusCode::NOT_MODIFIED | StatusCode::RANGE_NOT_SATISFIABLE, _) if range.is_some() => {}
                _ => return self.refused(response, exchange).await,
            }
            question = LookupKind::Head;
        }
    }

    fn exchange(&self, reply: &HeaderMap) -> Exchange {
        let age = s3::header(reply, AGE).and_then(|age| age.parse::<u64>().ok());
        // `Age` is rounded down, and a cache that was given `max-age` kept to it.
        let age = age.map_or(Duration::ZERO, |age| {
            Duration::from_secs(age.saturating_add(1)).min(self.max_age.max(Duration::from_secs(age)))
        });
        let sent = self.lookup.sent;
        Exchange {
            sent,
            answered: self.handle.cache.time.mark(),
            true_at: sent.before(age),
        }
    }

    fn learn(
        &self,
        version: Version,
        span: Span,
        asked: Option<ByteRange>,
        response: Response,
        exchange: Exchange,
    ) -> Answer {
        let (reply, body) = response.into_parts();
        let (tiers, name) = (&self.handle.cache.tiers, &self.handle.entry.name);
        let (id, size) = (
            tiers.addresses.content_id(&self.handle.origin.identity, name, &version),
            version.size,
        );
        let Some(head) = Head::new(version, &reply.headers) else {
            return self.uncacheable(exchange);
        };

        // The bytes are claimed before any reader can learn the version, so none fetches them again.
        let wanted = asked
            .and_then(|range| range.resolve(size))
            .map(|wanted| span::overlap(&wanted, &span));
        let fare = wanted.as_ref().and_then(|wanted| self.fare(span::length(wanted)));
        let mut state = self.handle.entry.state.write();
        let known = Arc::new(CachedHead {
            content: tiers.content(id, size, state.is_superseded_by(exchange)),
            terms: self.handle.terms.clone(),
            learned: exchange.answered,
            _charge: tiers
                .memory
                .budget
                .charge(Use::Catalog, (size_of::<CachedHead>() + head.weight()) as u64),
            head,
        });
        let object = self.handle.clone().at(known.clone());
        let flight = wanted
            .zip(fare)
            .and_then(|(wanted, fare)| Fill::adopt(&object, &wanted, Bytestream { body, span, turn: 0 }, fare));
        state.record(&known, exchange);
        drop(state);

        let brought = flight.as_ref().map_or(0..0, Fill::span);
        flight.map(Fill::launch);
        Answer::Version {
            known,
            true_at: exchange.true_at,
            brought,
            request_id: request_id(&reply.headers),
        }
    }

    fn fare(&self, bytes: u64) -> Option<FillBudget> {
        let memory = &self.handle.cache.tiers.memory;
        match self.is_prefetch {
            true => memory
                .lease_prefetch(bytes + fill::weight(bytes))
                .map(FillBudget::Guess),
            false => memory.lease(fill::weight(bytes)).map(Arc::new).map(FillBudget::Read),
        }
    }

    fn uncacheable(&self, exchange: Exchange) -> Answer {
        self.handle.lose(exchange);
        self.handle.entry.state.write().is_uncacheable = true;
        Answer::Uncacheable
    }

    async fn refused(&self, response: Response, exchange: Exchange) -> Answer {
        let (reply, body) = response.into_parts();
        if reply.status == StatusCode::NOT_FOUND {
            self.handle.lose(exchange);
        } else if reply.status.is_client_error() && reply.status != StatusCode::TOO_MANY_REQUESTS {
            let mut state = self.handle.entry.state.write();
            if state.confirmed(&self.handle.terms).is_some() {
                state.doubt(exchange.answered);
            }
        }
        match body.read_all(MAX_ERROR_BODY).await {
            Ok(body) => Answer::Refused(Arc::new(http::Response::from_parts(reply, body))),
            Err(_) => Answer::Failed(Error::from_reply(reply.status, &[])),
        }
    }

    fn finish(&self, answer: Answer) {
        let mut state = self.handle.entry.state.write();
        state.lookups.retain(|lookup| !Arc::ptr_eq(lookup, &self.lookup));
        state.lookups.shrink_to_fit();
        self.lookup.answer.send_replace(Some(answer));
    }
}

/// Should its task be dropped, its readers still get an answer.
impl Drop for Probe {
    fn drop(&mut self) {
        if self.lookup.answer.borrow().is_none() {
            self.finish(Answer::Failed(Error::unavailable("The proxy is shutting down.")));
        }
    }
}

fn request_id(reply: &HeaderMap) -> Option<HeaderValue> {
    HeaderValue::from_bytes(reply.get("x-amz-request-id")?.as_bytes()).ok()
}
