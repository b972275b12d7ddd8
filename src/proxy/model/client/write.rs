//! Writes of every kind, through the proxy.

use bytes::Bytes;
use futures_util::stream;
use http::header::IF_NONE_MATCH;
use http::{HeaderName, Method};

use super::session::Session;
use crate::proxy::model::content::Content;
use crate::proxy::model::history::{Effect, Stamp, Write};
use crate::proxy::model::random::one_in;
use crate::proxy::model::settings::BUCKET;
use crate::proxy::model::store::WRITE;
use crate::s3::{Body, Error, Payload, Request, xml};

pub async fn write(session: &Session, key: usize) {
    let (mut request, keys, effect) = plan(session, key);
    let number = {
        let mut history = session.world.history.lock();
        history.writes.push(Write {
            node: session.node,
            keys,
            effect,
            received: Stamp::NEVER,
            landed: Stamp::NEVER,
            ended: Stamp::NEVER,
            is_acknowledged: false,
        });
        history.writes.len() - 1
    };
    request.headers.insert(WRITE, number.into());
    let succeeded = session.leaving_sometimes(async {
        let (response, _) = session.proxy.handle(request).await;
        let is_success = response.status().is_success();
        let body = response.into_body().read_all(xml::MAX_BODY).await;
        is_success && body.is_ok_and(|body| !body.trim_ascii().starts_with(b"<Error>"))
    });
    let is_acknowledged = succeeded.await == Some(true);
    let mut history = session.world.history.lock();
    history.writes[number].ended = history.stamp();
    history.writes[number].is_acknowledged = is_acknowledged;
}

fn plan(session: &Session, key: usize) -> (Request, Vec<usize>, Effect) {
    let world = &session.world;
    let other = *fastrand::choice(&world.used).unwrap();
    let name = &world.keys[key].name;
    let content = world.new_content(key);
    let (request, effect) = match fastrand::u8(..10) {
        0 => (session.request(Method::DELETE, name, []), Effect::Delete),
        // A tag that is set through another node changes nothing that a listing shows, so no promise covers it.
        1 if world.nodes == 1 => (
            session.request(Method::PUT, &format!("{name}?tagging"), []),
            Effect::Relabel,
        ),
        2 => {
            let source = format!("{BUCKET}/{}", world.keys[other].name);
            let headers = [(HeaderName::from_static("x-amz-copy-source"), Some(source))];
            (session.request(Method::PUT, name, headers), Effect::Store(content))
        }
        3 => (
            session.request(Method::POST, &format!("{name}?uploadId=1"), []),
            Effect::Store(content),
        ),
        4 => {
            let objects = [key, other].map(|key| format!("<Object><Key>{}</Key></Object>", world.keys[key].name));
            let mut request = session.request(Method::POST, "?delete", []);
            request.payload = Bytes::from(format!("<Delete>{}</Delete>", objects.concat())).into();
            return (request, vec![key, other], Effect::Delete);
        }
        _ => {
            let mut request = session.request(Method::PUT, name, [(IF_NONE_MATCH, one_in(6).then(|| "*".into()))]);
            request.payload = upload(content);
            (request, Effect::Store(content))
        }
    };
    (request, vec![key], effect)
}

/// In two pieces, of which the second sometimes fails its checksum.
fn upload(content: Content) -> Payload {
    let middle = fastrand::u64(..=content.size);
    let last = if one_in(12) {
        Err(Error::bad_request("BadDigest", "The checksum is wrong."))
    } else {
        Ok(content.bytes(middle..content.size))
    };
    Payload {
        body: Body::from_stream(stream::iter([Ok(content.bytes(0..middle)), last])),
        length: Some(content.size),
        ..Payload::default()
    }
}
