//! Listings. They always come from the upstream, and confirm or outdate every cached object that they name.

use std::sync::Arc;

use bytes::BytesMut;
use futures_util::StreamExt;
use http_body_util::BodyExt;

use super::Proxy;
use crate::cache::{Exchange, Terms};
use crate::s3::{Body, Error, Listing, Request, Response, xml};

/// A page's tree takes a few times its text.
const WEIGHT_PER_BYTE: u64 = 4;

impl Proxy {
    pub(super) async fn list(self: &Arc<Self>, request: Request) -> Result<Response, Error> {
        let origin = &self.routes.find(&request.name)?.origin;
        let (bucket, terms) = (request.name.clone(), Terms::of(&request.headers));
        let scope = format!("{}{}", bucket.as_str(), request.query.get("prefix").unwrap_or_default());
        let continues = ["continuation-token", "marker", "key-marker"]
            .iter()
            .any(|name| request.query.get(name).is_some_and(|value| !value.is_empty()));
        let sent = self.cache.mark();
        let response = self.relay(request).await?;
        if !response.status().is_success() {
            return Ok(response);
        }

        self.cache.note_listing();
        let (reply, mut body) = response.into_parts();
        let (mut page, mut leases) = (BytesMut::new(), Vec::new());
        while let Some(piece) = body.next_piece().await? {
            leases.push(self.cache.admit(piece.len() as u64 * WEIGHT_PER_BYTE).await?);
            page.extend_from_slice(&piece);
            if page.len() > xml::MAX_BODY {
                self.cache.doubt_all(&scope);
                let whole = futures_util::stream::iter([Ok(page.freeze())]).chain(body.into_data_stream());
                return Ok(Response::from_parts(reply, Body::from_stream(whole)));
            }
        }
        let exchange = Exchange { sent, answered: self.cache.mark(), true_at: sent };
        match Listing::parse(bucket.bucket(), &page) {
            Some(listing) => {
                for listed in &listing.objects {
                    if let Some(handle) = self.cache.existing(origin, &listed.name, &terms) {
                        handle.listed(listed.version.as_ref(), listed.modified, exchange);
                        handle.follow();
                    }
                }
                self.prefetcher.iter().for_each(|prefetcher| prefetcher.listed(&scope, &listing, continues, sent));
            }
            // The client may read more out of it than we can.
            None => self.cache.doubt_all(&scope),
        }
        Ok(Response::from_parts(reply, self.cache.hold(page.into()).into()))
    }
}
