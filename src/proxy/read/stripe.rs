//! Another cache's GET for part of one stripe.
//!
//! It is an ordinary range read, with three differences. It leads to no prefetch, since the asker predicts for itself.
//! Its fills go to the store, and never to a shared cache. And what the cache would only relay is declined, since the
//! asker can get that from the store just as well.

use http::HeaderMap;

use super::failure::Unserved;
use super::request::ReadRequest;
use crate::cache::span::STRIPE;
use crate::cache::{Asker, Requester, Terms};
use crate::proxy::event::{Answer, Asked, Event};
use crate::proxy::outcome::Outcome;
use crate::proxy::shared::Proxy;
use crate::s3::{Body, ByteRange, Error, Request, Response, holding, is_under_kms, stripe};

impl Proxy {
    /// For a request that came to the S3 listener.
    pub(in crate::proxy) async fn read_for_peer(&self, request: Request) -> (Response, Event) {
        let mut event = Event::new(request.name.clone(), Asked::Other, Answer::Other, Outcome::Miss);
        let is_over_tls = self.listens_with_tls && request.headers.contains_key(stripe::OVER_TLS);
        let answer = match self.requester(&request, Terms::of(&request)) {
            Ok(requester) => {
                let requester = requester.on_behalf_of(Asker::Peer);
                self.read_stripe(requester, request, &mut event).await
            }
            Err(error) => Err(error),
        };
        let answer = answer.and_then(|response| unless_exposed(response.headers(), is_over_tls).map(|()| response));
        let mut response = answer.unwrap_or_else(|error| {
            event.answer = Answer::Other;
            event.outcome = Outcome::Miss;
            error.into_response()
        });
        event.outcome.label(&mut response);
        (response, event)
    }

    pub(in crate::proxy) async fn read_stripe(
        &self,
        requester: Requester,
        request: Request,
        event: &mut Event,
    ) -> Result<Response, Error> {
        let read = ReadRequest::of(&request).map_err(|why| stripe::declined(why.as_str()))?;
        event.asked = read.asked();
        let offset = match read.range {
            Some(ByteRange::Between(first, last)) if first / STRIPE == last / STRIPE => first,
            Some(ByteRange::Suffix(_)) if requester.asker == Asker::Run => 0,
            _ => return Err(stripe::bad_range()),
        };
        let hold = requester.answer_for_stripe(&request.name, offset);
        let served = match read.name_ref(requester, &request.name) {
            Ok(name) => self.read_cached(name, &read, event).await,
            Err(why) => Err(why.into()),
        };
        match served {
            Ok(response) => Ok(response.map(|body| match body {
                Body::Streaming(_) => Body::new(holding(body, hold)),
                whole => whole,
            })),
            Err(Unserved::Failed(error)) => Err(error),
            Err(Unserved::Bypass(why)) => Err(stripe::declined(why.as_str())),
            Err(Unserved::StartOver) => Err(stripe::declined("it keeps changing")),
        }
    }
}

/// The asker may not know yet that the object is under a KMS key, so this side has to keep it off a plain connection.
fn unless_exposed(answer: &HeaderMap, is_over_tls: bool) -> Result<(), Error> {
    if is_under_kms(answer) && !is_over_tls {
        return Err(stripe::declined("objects under a KMS key are shared only over TLS"));
    }
    Ok(())
}
