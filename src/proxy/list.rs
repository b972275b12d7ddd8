//! Listings. They always come from the upstream, and confirm or outdate every cached object that they name.

use std::sync::Arc;

use futures_util::StreamExt;
use http_body_util::BodyExt;

use super::Proxy;
use crate::cache::{Exchange, Lease, Terms};
use crate::s3::{Body, Error, Listing, Request, Response, xml};

/// A page's tree takes a few times its text.
const WEIGHT_PER_BYTE: u64 = 4;

#[derive(Default)]
struct Page {
    text: Vec<u8>,
    leases: Vec<Lease>,
}

/// Who reads a listing. Only a client goes on to open what it names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lister {
    Client,
    Proxy,
}

impl Proxy {
    pub async fn list(self: &Arc<Self>, request: Request, lister: Lister) -> Result<Response, Error> {
        let origin = &self.routes.find(&request.name)?.origin;
        let (bucket, terms) = (request.name.clone(), Terms::of(&request.headers));
        let scope = format!("{}{}", bucket.as_str(), request.query.get("prefix").unwrap_or_default());
        let continues = ["continuation-token", "marker", "key-marker"]
            .iter()
            .any(|name| request.query.get(name).is_some_and(|value| !value.is_empty()));
        let sent = self.cache.mark();
        let (reply, mut body) = self.relay(request).await?.into_parts();
        if !reply.status.is_success() {
            return Ok(Response::from_parts(reply, body));
        }
        self.cache.note_listing();
        let page = self.read_page(&mut body).await?;
        if page.text.len() > xml::MAX_BODY {
            self.cache.doubt_all(&scope);
            let start = futures_util::stream::iter([Ok(self.cache.hold(page.text))]);
            return Ok(Response::from_parts(
                reply,
                Body::from_stream(start.chain(body.into_data_stream())),
            ));
        }
        let exchange = Exchange {
            sent,
            answered: self.cache.mark(),
            true_at: sent,
        };
        match Listing::parse(bucket.bucket(), &page.text) {
            Some(listing) => {
                for listed in &listing.objects {
                    if let Some(handle) = self.cache.existing(origin, &listed.name, &terms) {
                        handle.listed(listed.version.as_ref(), listed.modified, exchange);
                        if lister == Lister::Client {
                            handle.name_to_client(sent);
                            handle.follow();
                        }
                    }
                }
                if let (Some(prefetcher), Lister::Client) = (&self.prefetcher, lister) {
                    prefetcher.listed(&scope, &listing, continues, sent);
                }
            }
            // The client may read more out of it than we can.
            None => self.cache.doubt_all(&scope),
        }
        Ok(Response::from_parts(reply, self.cache.hold(page.text).into()))
    }

    /// Reads to the body's end, or to just past the largest page that is parsed.
    async fn read_page(&self, body: &mut Body) -> Result<Page, Error> {
        let mut page = Page::default();
        while page.text.len() <= xml::MAX_BODY
            && let Some(piece) = body.next_piece().await?
        {
            page.leases
                .push(self.cache.admit(piece.len() as u64 * WEIGHT_PER_BYTE).await?);
            page.text.extend_from_slice(&piece);
        }
        Ok(page)
    }
}
