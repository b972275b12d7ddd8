//! Listings: the cache answers or fetches them, and the prefetcher learns their names.

use super::shared::Proxy;
use crate::cache::{Lister, Terms};
use crate::s3::{Error, Request, Response};

impl Proxy {
    pub async fn list(&self, request: Request, lister: Lister) -> Result<Response, Error> {
        let requester = self.requester(&request, Terms::of(&request))?;
        let scope = format!(
            "{}{}",
            request.name.as_str(),
            request.query.get("prefix").unwrap_or_default()
        );
        let continues = ["continuation-token", "marker", "key-marker"]
            .iter()
            .any(|name| request.query.get(name).is_some_and(|value| !value.is_empty()));
        let reply = requester.list(request, lister).await?;
        if let (Some(prefetcher), Some(listing), Lister::Client) = (&self.prefetcher, &reply.listing, lister) {
            prefetcher.listed(&scope, listing, continues, reply.sent);
        }
        Ok(reply.response)
    }
}
