//! Single reads.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Method;
use http::header::{AGE, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_MATCH, IF_NONE_MATCH, RANGE};

use super::session::{OnDrop, Session};
use crate::proxy::model::content::Content;
use crate::proxy::model::history::{Question, Read, Reply, Stamp};
use crate::proxy::model::random::{one_in, pick};
use crate::proxy::model::store::LABEL;
use crate::proxy::model::world::World;
use crate::s3::{ByteRange, ContentRange, Response, header};

pub fn get(key: usize, range: Option<ByteRange>) -> Question {
    Question {
        key,
        range,
        ..Question::default()
    }
}

/// Gives the version that the answer named.
pub async fn read(session: &Session, mut question: Question) -> Option<Content> {
    let world = &session.world;
    question.principal = session.principal;
    let headers = [
        (RANGE, question.range.map(|range| range.to_string())),
        (IF_MATCH, question.if_match.map(Content::etag)),
        (IF_NONE_MATCH, question.if_none_match.map(Content::etag)),
        (CACHE_CONTROL, question.no_cache.then(|| "no-cache".into())),
    ];
    let method = if question.is_head { Method::HEAD } else { Method::GET };
    let request = session.request(method, &world.keys[question.key].name, headers);
    let number = {
        let mut history = world.history.lock();
        let began = history.stamp();
        history.reads.push(Read {
            node: session.node,
            question,
            began,
            ended: Stamp::NEVER,
            reply: None,
            is_calm: world.is_calm.load(Relaxed),
        });
        history.reads.len() - 1
    };
    let end = OnDrop(|| {
        let mut history = world.history.lock();
        history.reads[number].ended = history.stamp();
    });
    let (response, _) = session.proxy.handle(request).await;
    drop(end);
    let headers = response.headers();
    let content = header(headers, ETAG).and_then(Content::of_etag);
    let reply = Reply {
        status: response.status().as_u16(),
        cache: header(headers, "x-cache").unwrap().into(),
        age: header(headers, AGE).map(|age| age.parse().unwrap()),
        content,
        label: header(headers, LABEL).map(|label| label.parse().unwrap()),
        is_broken: false,
    };
    world.history.lock().reads[number].reply = Some(reply);
    if response.status().is_success() && !is_whole(world, response, content.unwrap(), question).await {
        world.history.lock().reads[number].reply.as_mut().unwrap().is_broken = true;
    }
    content
}

/// Whether the body came to its end. It may break, but every byte before that belongs to the version in the head.
async fn is_whole(world: &World, response: Response, content: Content, question: Question) -> bool {
    let (head, mut body) = response.into_parts();
    let size = content.size;
    let mut span = 0..size;
    if head.status == 206 {
        span = question.range.unwrap().resolve(size).unwrap();
        let span = span.clone();
        let stated = ContentRange::parse(header(&head.headers, CONTENT_RANGE).unwrap());
        assert_eq!(stated, Some(ContentRange { span, size }), "{question:?}");
    }
    let length = span.end - span.start;
    assert_eq!(head.headers[CONTENT_LENGTH], length.to_string(), "{question:?}");
    let slowness = if one_in(10) { pick([10, 5000]) } else { 0 };
    loop {
        let Ok(piece) = body.next_piece().await else {
            return false;
        };
        let Some(piece) = piece else {
            assert!(
                span.is_empty() || question.is_head,
                "a short body passed as whole: {question:?}"
            );
            return true;
        };
        let part = span.start..span.start + piece.len() as u64;
        assert!(part.end <= span.end, "too many bytes: {question:?}");
        assert!(
            piece == content.bytes(part.clone()),
            "wrong bytes in {part:?} of {content:?}: {question:?}"
        );
        span.start = part.end;
        world.pause(Duration::from_millis(fastrand::u64(..=slowness))).await;
    }
}
