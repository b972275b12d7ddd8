//! Listings. One from the upstream confirms or invalidates each cached object that it names; a cached one does neither.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::header::{AGE, CACHE_CONTROL, CONTENT_TYPE, ORIGIN, PRAGMA};
use http::{HeaderMap, HeaderValue};
use http_body_util::BodyExt;

use super::name_ref::NameRef;
use super::origin::{age_of, client_max_age, limit_age};
use super::requester::Requester;
use crate::cache::base::budget::{Lease, Use};
use crate::cache::base::time::{Exchange, Moment};
use crate::cache::names::listed::{Page, Scope};
use crate::cache::names::listings::{CachedListing, ListingKey};
use crate::s3::{Body, Error, Listing, Name, Operation, Request, Response, xml};

/// A page's tree takes a few times its text.
const WEIGHT_PER_BYTE: u64 = 4;

/// Who reads a listing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lister {
    /// It goes on to open what the listing names.
    Client,
    /// `warm`, which takes no listing from the cache.
    Proxy,
    /// A client is expected to ask for the same soon.
    Prefetcher,
    /// No client sees it, or will ask for it.
    Background,
}

pub struct ListReply {
    pub response: Response,
    /// `None` for an error, and for a page that says nothing of current versions or cannot be read.
    pub listing: Option<Listing>,
    /// When the upstream was asked for it.
    pub sent: Moment,
    pub(super) page: Option<Arc<Page>>,
}

impl ListReply {
    fn unread(response: Response, sent: Moment) -> Self {
        Self {
            response,
            listing: None,
            sent,
            page: None,
        }
    }
}

impl Requester {
    pub async fn list(&self, request: Request, lister: Lister) -> Result<ListReply, Error> {
        let reply = self.cached_or_fetched(request, lister).await?;
        if let Some(listing) = reply.listing.as_ref().filter(|_| lister == Lister::Client) {
            for name in listing
                .objects
                .iter()
                .filter_map(|listed| NameRef::existing(self, &listed.name))
            {
                name.name_to_client(reply.sent);
                name.follow();
            }
        }
        Ok(reply)
    }

    async fn cached_or_fetched(&self, request: Request, lister: Lister) -> Result<ListReply, Error> {
        let Some((key, max_age)) = self
            .cache_key(&request)
            .filter(|_| matches!(lister, Lister::Client | Lister::Prefetcher))
        else {
            return self.fetch_listing(request, lister, None).await;
        };
        if let Some(reply) = self.cached_listing(&request, &key, max_age) {
            return Ok(reply);
        }
        // Only one turn is waited for, or listings that writes keep outdating would go one after another.
        let lock = self.cache.listings.lock_of(&key);
        let turn = lock.try_lock();
        if turn.is_err() && !max_age.is_zero() {
            drop(lock.lock().await);
            if let Some(reply) = self.cached_listing(&request, &key, max_age) {
                return Ok(reply);
            }
        }
        self.fetch_listing(request, lister, Some((key, max_age))).await
    }

    /// Under what a listing is cached, and how old this client lets it be. `None` if it is never cached.
    fn cache_key(&self, request: &Request) -> Option<(ListingKey, Duration)> {
        let allowed = self.cache.rules.load().list_max_age(&prefix_of(request)?);
        let is_plain = request.operation != Operation::ListObjectVersions
            && request.unfamiliar_parameter().is_none()
            && request.store_specific_header().is_none()
            && !request.headers.contains_key(ORIGIN)
            && !request.headers.contains_key("x-amz-optional-object-attributes");
        if allowed.is_zero() || !is_plain {
            return None;
        }
        let mut query: Vec<_> = request
            .query
            .iter()
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        query.sort();
        let key = ListingKey {
            bucket: request.name.bucket().to_owned(),
            query,
            terms: self.terms.clone(),
        };
        let bounds = [CACHE_CONTROL, PRAGMA]
            .into_iter()
            .flat_map(|name| request.headers.get_all(name));
        Some((key, bounds.filter_map(client_max_age).fold(allowed, Duration::min)))
    }

    fn cached_listing(&self, request: &Request, key: &ListingKey, max_age: Duration) -> Option<ListReply> {
        let cached = self.cache.listings.get(key)?;
        let now = self.cache.time.mark();
        let age = now.since(cached.exchange.true_at);
        if age > max_age.min(cached.max_age) || cached.exchange.sent <= self.unchanged_since(request, now)? {
            return None;
        }
        let mut response = Response::new(cached.body.clone().into());
        *response.headers_mut() = cached.headers.clone();
        response.headers_mut().insert(AGE, age.as_secs().into());
        let listing = Listing::parse(request.name.bucket(), &cached.body);
        Some(ListReply {
            response,
            listing,
            sent: cached.exchange.sent,
            page: None,
        })
    }

    /// When the proxy last wrote anything that this listing may cover; `None` while such a write may land.
    fn unchanged_since(&self, request: &Request, now: Moment) -> Option<Moment> {
        let written = self
            .cache
            .catalog
            .fences()
            .slot(prefix_of(request)?.folder())
            .quiet_since(now)?;
        Some(written.max(self.cache.listings_barrier.load()))
    }

    async fn fetch_listing(
        &self,
        mut request: Request,
        lister: Lister,
        cache_as: Option<(ListingKey, Duration)>,
    ) -> Result<ListReply, Error> {
        let cache = &self.cache;
        let bucket = request.name.clone();
        let scope = Scope {
            prefix: request.query.get("prefix").unwrap_or_default().to_owned(),
            delimiter: request.query.get("delimiter").map(str::to_owned),
        };
        // It may ask for a snapshot.
        let is_current = request.store_specific_header().is_none();
        let versions = cache
            .rules
            .load()
            .allow_an_age()
            .then(|| cache.listed.bucket(&bucket, &self.terms));

        let sent = cache.time.mark();
        let quiet_for = self
            .unchanged_since(&request, sent)
            .map_or(Duration::ZERO, |at| sent.since(at.max(Moment::OPENED)));
        let upstream_age = cache_as
            .as_ref()
            .map_or(0, |(_, max_age)| quiet_for.min(*max_age / 2).as_secs());
        let upstream_age = Duration::from_secs(upstream_age);
        request.headers.remove(CACHE_CONTROL);
        limit_age(&mut request, upstream_age);
        let response = self
            .origin
            .upstream
            .send(request)
            .await
            .map_err(|failure| failure.error)?;
        if !response.status().is_success() || !is_current {
            if let Some((key, _)) = cache_as.filter(|_| response.status().is_client_error()) {
                cache.listings.remove(&key);
            }
            return Ok(ListReply::unread(response, sent));
        }

        let (mut reply, mut body) = response.into_parts();
        let (text, _leases) = self.read_page(&mut body).await?;
        let is_whole = text.len() <= xml::MAX_BODY;
        let exchange = Exchange {
            sent,
            answered: cache.time.mark(),
            true_at: sent.before(age_of(&reply.headers, upstream_age)),
        };
        if exchange.true_at == sent {
            reply.headers.remove(AGE);
        }
        let Some(listing) = Listing::parse(bucket.bucket(), &text).filter(|_| is_whole) else {
            if lister != Lister::Background {
                // The client may read more out of it than we can.
                cache.invalidate_all(&format!("{}{}", bucket.as_str(), scope.prefix));
            }
            let start = futures_util::stream::iter([Ok(cache.hold(text, Use::Work))]);
            let body = Body::from_stream(start.chain(body.into_data_stream()));
            return Ok(ListReply::unread(Response::from_parts(reply, body), sent));
        };

        // In this order, so that a name which enters the catalog meanwhile meets either this page or the walk.
        let page = versions.and_then(|versions| cache.listed.insert(&versions, scope, &listing, exchange));
        if lister != Lister::Background {
            cache.last_listing.advance(cache.time.mark());
            self.tell_names(&listing, exchange);
        }
        let body = match cache_as {
            Some((key, _)) => self.keep_listing(key, &reply.headers, text, &listing, exchange),
            None => cache.hold(text, Use::Work),
        };
        Ok(ListReply {
            response: Response::from_parts(reply, body.into()),
            listing: Some(listing),
            sent,
            page,
        })
    }

    fn tell_names(&self, listing: &Listing, exchange: Exchange) {
        for listed in &listing.objects {
            if let Some(name) = NameRef::existing(self, &listed.name) {
                name.update(|state| state.listed(&self.terms, listed.version.as_ref(), listed.modified, exchange));
            }
        }
    }

    fn keep_listing(
        &self,
        key: ListingKey,
        reply: &HeaderMap,
        mut text: Vec<u8>,
        listing: &Listing,
        exchange: Exchange,
    ) -> Bytes {
        let rules = self.cache.rules.load();
        let ages = listing.objects.iter().map(|listed| rules.list_max_age(&listed.name));
        let max_age = ages.min().unwrap_or(Duration::MAX);
        if max_age.is_zero() {
            self.cache.listings.remove(&key);
            return self.cache.hold(text, Use::Work);
        }
        let mut headers = HeaderMap::new();
        for name in [CONTENT_TYPE.as_str(), "x-amz-bucket-region", "x-amz-request-charged"] {
            // Copied, since a reply's values keep its connection's buffer alive.
            if let Some(Ok(value)) = reply.get(name).map(|value| HeaderValue::from_bytes(value.as_bytes()))
                && let Ok(name) = http::HeaderName::try_from(name)
            {
                headers.insert(name, value);
            }
        }
        text.shrink_to_fit();
        let body = self.cache.hold(text, Use::Catalog);
        self.cache.listings.insert(
            key,
            CachedListing {
                headers,
                body: body.clone(),
                exchange,
                max_age,
            },
        );
        body
    }

    /// Reads to the body's end, or to just past the largest page that is parsed.
    async fn read_page(&self, body: &mut Body) -> Result<(Vec<u8>, Vec<Lease>), Error> {
        let (mut text, mut leases) = (Vec::new(), Vec::new());
        while text.len() <= xml::MAX_BODY
            && let Some(piece) = body.next_piece().await?
        {
            leases.push(self.cache.admit(piece.len() as u64 * WEIGHT_PER_BYTE, None).await?);
            text.extend_from_slice(&piece);
        }
        Ok((text, leases))
    }
}

fn prefix_of(request: &Request) -> Option<Name> {
    Name::new(request.name.bucket(), request.query.get("prefix").unwrap_or_default()).ok()
}
