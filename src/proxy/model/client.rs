//! A client that does random things, checks every byte that it gets, and notes the rest in the history.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::header::{AGE, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_MATCH, IF_NONE_MATCH, RANGE};
use http::{HeaderName, Method};
use tokio::time::timeout;

use super::history::{Content, Effect, Question, Read, Reply, Stamp, Sweep, VARIANTS, Write};
use super::store::{LABEL, WRITE};
use super::{BUCKET, World, one_in, pause, pick};
use crate::proxy::Proxy;
use crate::s3::{Body, ByteRange, ContentRange, Error, Name, Payload, Request, Response, header, xml};

pub struct Client {
    pub world: Arc<World>,
    pub proxy: Arc<Proxy>,
}

impl Client {
    pub async fn act(&self) {
        pause(Duration::from_millis(fastrand::u64(
            ..=pick([0, 0, 5, 50, 50, 500, 3000, 12_000]),
        )))
        .await;
        if one_in(100) {
            pause(Duration::from_secs(fastrand::u64(..400))).await;
        }
        // Most of what happens meets on the first keys.
        let key = fastrand::usize(..pick([1, 2, self.world.keys.len()]));
        match fastrand::u8(..100) {
            0..48 => _ = leaving_sometimes(self.read(self.question(key))).await,
            48..53 => _ = leaving_sometimes(self.read_in_sequence(key)).await,
            53..57 => _ = leaving_sometimes(self.scan()).await,
            57..63 => _ = leaving_sometimes(self.list()).await,
            63..78 => self.write(key).await,
            78..94 => self.write_around(key),
            94 => self.crowd_the_catalog(),
            95..97 => self.purge(pick([self.world.keys[key].as_str(), "a/", ""])).await,
            97..99 => _ = leaving_sometimes(self.proxy.warm(Name::new(BUCKET, &self.world.keys[key]).unwrap())).await,
            _ => self.world.damage_disk(),
        }
    }

    /// With little memory, this evicts the entries that nobody holds.
    fn crowd_the_catalog(&self) {
        self.proxy.cache.evict_names();
    }

    fn question(&self, key: usize) -> Question {
        let reach = self.world.sizes[key] + self.world.sizes[key] / 8 + 1;
        let (start, length) = (fastrand::u64(..reach), fastrand::u64(1..=pick([100, 20_000, reach])));
        let part = Some(ByteRange::of(&(start..start + length)));
        let range = pick([
            None,
            None,
            part,
            part,
            part,
            Some(ByteRange::From(start)),
            Some(ByteRange::Suffix(length)),
        ]);
        let condition = one_in(6).then(|| self.earlier_content(key)).flatten();
        let (if_match, if_none_match) = pick([(condition, None), (None, condition)]);
        Question {
            key,
            is_head: range.is_none() && one_in(2),
            range,
            if_match,
            if_none_match,
            no_cache: one_in(20),
        }
    }

    /// One of the key's last few.
    fn earlier_content(&self, key: usize) -> Option<Content> {
        let history = self.world.history.lock();
        history.states[key].iter().rev().nth(fastrand::usize(..3))?.content
    }

    fn new_content(&self, key: usize) -> Content {
        let usual = self.world.sizes[key];
        let size = if one_in(30) {
            0
        } else {
            pick([usual, usual, fastrand::u64(..=usual)])
        };
        let new = Content {
            variant: fastrand::u64(..VARIANTS),
            size,
        };
        self.earlier_content(key).filter(|_| one_in(5)).unwrap_or(new)
    }

    pub async fn read(&self, question: Question) {
        let headers = [
            (RANGE, question.range.map(|range| range.to_string())),
            (IF_MATCH, question.if_match.map(Content::etag)),
            (IF_NONE_MATCH, question.if_none_match.map(Content::etag)),
            (CACHE_CONTROL, question.no_cache.then(|| "no-cache".into())),
        ];
        let method = if question.is_head { Method::HEAD } else { Method::GET };
        let request = request(method, &self.world.keys[question.key], headers);
        let number = {
            let mut history = self.world.history.lock();
            let (began, is_calm) = (history.stamp(), self.world.is_calm.load(Relaxed));
            history.reads.push(Read {
                question,
                began,
                reply: None,
                is_calm,
            });
            history.reads.len() - 1
        };
        let (response, _) = self.proxy.handle(request).await;
        let headers = response.headers();
        let content = header(headers, ETAG).and_then(Content::of_etag);
        let reply = Reply {
            at: self.world.history.lock().stamp(),
            status: response.status().as_u16(),
            cache: header(headers, "x-cache").unwrap().into(),
            age: header(headers, AGE).map(|age| age.parse().unwrap()),
            content,
            label: header(headers, LABEL).map(|label| label.parse().unwrap()),
            is_broken: false,
        };
        self.world.history.lock().reads[number].reply = Some(reply);
        if response.status().is_success() && !is_whole(response, content.unwrap(), question).await {
            self.world.history.lock().reads[number]
                .reply
                .as_mut()
                .unwrap()
                .is_broken = true;
        }
    }

    async fn read_in_sequence(&self, key: usize) {
        let step = self.world.sizes[key] / fastrand::u64(3..8) + 1;
        for start in (0..self.world.sizes[key]).step_by(step as usize) {
            self.read(Question {
                key,
                range: Some(ByteRange::of(&(start..start + step))),
                ..Question::default()
            })
            .await;
        }
    }

    /// Opens each listed object in turn, as an engine does.
    async fn scan(&self) {
        let (is_head, range) = pick([(true, None), (false, None), (false, Some(ByteRange::Suffix(64)))]);
        for key in self.list().await {
            self.read(Question {
                key,
                is_head,
                range,
                ..Question::default()
            })
            .await;
            if is_head || range.is_some() {
                self.read(Question {
                    key,
                    range: Some(ByteRange::Between(0, 999)),
                    ..Question::default()
                })
                .await;
            }
        }
    }

    async fn list(&self) -> Vec<usize> {
        let number = self.begin_sweep(true);
        let target = format!("?list-type=2&prefix={}", pick(["", "a/"]));
        let (response, _) = self.proxy.handle(request(Method::GET, &target, [])).await;
        let is_success = response.status().is_success();
        let Some(page) = response
            .into_body()
            .read_all(xml::MAX_BODY)
            .await
            .ok()
            .filter(|_| is_success)
        else {
            return Vec::new();
        };
        let page = xml::parse(&page).unwrap();
        let keys = Vec::from_iter(
            page.all("Contents")
                .map(|each| self.world.key_number(each.text_of("Key").unwrap())),
        );
        self.end_sweep(number, keys.clone());
        keys
    }

    async fn purge(&self, prefix: &str) {
        let number = self.begin_sweep(false);
        // A damaged disk may keep it from lasting, but not from holding now.
        _ = self.proxy.purge(&format!("{BUCKET}/{prefix}")).await;
        let keys = &self.world.keys;
        self.end_sweep(
            number,
            (0..keys.len()).filter(|key| keys[*key].starts_with(prefix)).collect(),
        );
    }

    fn begin_sweep(&self, is_listing: bool) -> usize {
        let mut history = self.world.history.lock();
        let began = history.stamp();
        history.sweeps.push(Sweep {
            began,
            ended: Stamp::NEVER,
            keys: Vec::new(),
            is_listing,
        });
        history.sweeps.len() - 1
    }

    fn end_sweep(&self, number: usize, keys: Vec<usize>) {
        let mut history = self.world.history.lock();
        (history.sweeps[number].ended, history.sweeps[number].keys) = (history.stamp(), keys);
    }

    pub fn write_around(&self, key: usize) {
        let effect = if one_in(8) {
            Effect::Delete
        } else {
            Effect::Store(self.new_content(key))
        };
        self.world.history.lock().apply(key, effect, false);
    }

    async fn write(&self, key: usize) {
        let (mut request, keys, effect) = self.plan_write(key);
        let number = {
            let (mut history, never) = (self.world.history.lock(), Stamp::NEVER);
            let write = Write {
                keys,
                effect,
                received: never,
                landed: never,
                ended: never,
                is_acknowledged: false,
            };
            history.writes.push(write);
            history.writes.len() - 1
        };
        request.headers.insert(WRITE, number.into());
        let succeeded = leaving_sometimes(async {
            let (response, _) = self.proxy.handle(request).await;
            let is_success = response.status().is_success();
            let body = response.into_body().read_all(xml::MAX_BODY).await;
            is_success && body.is_ok_and(|body| !body.trim_ascii().starts_with(b"<Error>"))
        });
        let is_acknowledged = succeeded.await == Some(true);
        let mut history = self.world.history.lock();
        (history.writes[number].ended, history.writes[number].is_acknowledged) = (history.stamp(), is_acknowledged);
    }

    fn plan_write(&self, key: usize) -> (Request, Vec<usize>, Effect) {
        let (names, other) = (&self.world.keys, fastrand::usize(..self.world.keys.len()));
        let (name, content) = (&names[key], self.new_content(key));
        let source = (
            HeaderName::from_static("x-amz-copy-source"),
            Some(format!("{BUCKET}/{}", names[other])),
        );
        let (request, effect) = match fastrand::u8(..10) {
            0 => (request(Method::DELETE, name, []), Effect::Delete),
            1 => (request(Method::PUT, &format!("{name}?tagging"), []), Effect::Relabel),
            2 => (request(Method::PUT, name, [source]), Effect::Store(content)),
            3 => (
                request(Method::POST, &format!("{name}?uploadId=1"), []),
                Effect::Store(content),
            ),
            4 => {
                let objects = [key, other]
                    .map(|key| format!("<Object><Key>{}</Key></Object>", names[key]))
                    .concat();
                let payload = Bytes::from(format!("<Delete>{objects}</Delete>")).into();
                return (
                    Request {
                        payload,
                        ..request(Method::POST, "?delete", [])
                    },
                    vec![key, other],
                    Effect::Delete,
                );
            }
            _ => {
                let head = request(Method::PUT, name, [(IF_NONE_MATCH, one_in(6).then(|| "*".into()))]);
                (
                    Request {
                        payload: upload(content),
                        ..head
                    },
                    Effect::Store(content),
                )
            }
        };
        (request, vec![key], effect)
    }
}

fn request<const N: usize>(method: Method, target: &str, headers: [(HeaderName, Option<String>); N]) -> Request {
    let mut head = http::Request::builder()
        .method(method)
        .uri(format!("/{BUCKET}/{target}"));
    for (name, value) in headers.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        head = head.header(name, value);
    }
    Request::parse(head.body(()).unwrap().into_parts().0, None).unwrap()
}

/// In two pieces, of which the second sometimes fails its checksum.
fn upload(content: Content) -> Payload {
    let middle = fastrand::u64(..=content.size);
    let refusal = Error::bad_request("BadDigest", "The checksum is wrong.");
    let last = if one_in(12) {
        Err(refusal)
    } else {
        Ok(content.bytes(middle..content.size))
    };
    let body = Body::from_stream(stream::iter([Ok(content.bytes(0..middle)), last]));
    Payload {
        body,
        length: Some(content.size),
        sha256: None,
        trailer: None,
    }
}

async fn leaving_sometimes<T>(action: impl Future<Output = T>) -> Option<T> {
    match one_in(8) {
        true => timeout(Duration::from_millis(fastrand::u64(..pick([5, 100, 1000]))), action)
            .await
            .ok(),
        false => Some(action.await),
    }
}

/// Whether the body came to its end. It may break, but every byte before that belongs to the version in the head.
async fn is_whole(response: Response, content: Content, question: Question) -> bool {
    let (head, mut body) = response.into_parts();
    let mut span = 0..content.size;
    if head.status == 206 {
        span = question.range.unwrap().resolve(content.size).unwrap();
        let stated = ContentRange::parse(header(&head.headers, CONTENT_RANGE).unwrap());
        assert_eq!(
            stated,
            Some(ContentRange {
                span: span.clone(),
                size: content.size
            }),
            "{question:?}"
        );
    }
    assert_eq!(
        head.headers[CONTENT_LENGTH],
        (span.end - span.start).to_string(),
        "{question:?}"
    );
    let slowness = if one_in(10) { pick([10, 5000]) } else { 0 };
    loop {
        match body.next_piece().await {
            Ok(Some(piece)) => {
                let part = span.start..span.start + piece.len() as u64;
                assert!(part.end <= span.end, "too many bytes: {question:?}");
                assert!(
                    piece == content.bytes(part.clone()),
                    "wrong bytes in {part:?} of {content:?}: {question:?}"
                );
                span.start = part.end;
                pause(Duration::from_millis(fastrand::u64(..=slowness))).await;
            }
            Ok(None) => {
                assert!(
                    span.is_empty() || question.is_head,
                    "a short body passed as whole: {question:?}"
                );
                return true;
            }
            Err(_) => return false,
        }
    }
}
