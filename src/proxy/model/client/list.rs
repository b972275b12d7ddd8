//! Listings, page by page, in both versions of ListObjects.

use std::time::Duration;

use http::Method;
use http::header::{AGE, CACHE_CONTROL};

use super::session::{OnDrop, Session};
use crate::proxy::model::content::Content;
use crate::proxy::model::history::{Entry, Listing, Stamp};
use crate::proxy::model::random::one_in;
use crate::proxy::model::store::date;
use crate::proxy::model::world::World;
use crate::s3::xml::{self, Element};

/// The keys under `prefix`, up to the first page that fails.
pub async fn list(session: &Session, prefix: &str) -> Vec<usize> {
    let mut pager = Pager::new(session, prefix);
    while pager.next().await.is_some() {}
    pager.keys
}

pub struct Pager<'a> {
    session: &'a Session,
    prefix: &'a str,
    is_by_marker: bool,
    began: Option<Stamp>,
    token: Option<String>,
    /// The keys so far.
    pub keys: Vec<usize>,
}

impl<'a> Pager<'a> {
    pub fn new(session: &'a Session, prefix: &'a str) -> Self {
        Self {
            session,
            prefix,
            is_by_marker: one_in(2),
            began: None,
            token: None,
            keys: Vec::new(),
        }
    }

    /// Takes a page. `None` if it failed or was the last.
    pub async fn next(&mut self) -> Option<()> {
        let Self { session, prefix, .. } = *self;
        let world = &session.world;
        let after = self.keys.last().map_or("", |key| &world.keys[*key].name);
        let position = match &self.token {
            Some(token) => format!("list-type=2&continuation-token={token}"),
            None if self.is_by_marker => format!("marker={after}"),
            None => "list-type=2".into(),
        };
        let no_cache = one_in(40);
        let request = session.request(
            Method::GET,
            &format!("?prefix={prefix}&{position}"),
            [(CACHE_CONTROL, no_cache.then(|| "no-cache".into()))],
        );
        let mut keys = world.keys_under(prefix, after);
        let number = {
            let mut history = world.history.lock();
            let began = history.stamp();
            history.listings.push(Listing {
                node: session.node,
                principal: session.principal,
                prefix: prefix.into(),
                no_cache,
                first_began: *self.began.get_or_insert(began),
                began,
                ended: Stamp::NEVER,
                status: None,
                is_stale: false,
                has_age: false,
                keys: keys.clone(),
                entries: None,
            });
            history.listings.len() - 1
        };
        let end = OnDrop(|| {
            let mut history = world.history.lock();
            history.listings[number].ended = history.stamp();
        });
        let (response, _) = session.proxy.handle(request).await;
        let status = response.status();
        let is_stale = response.headers().get("x-cache").is_some_and(|value| value == "STALE");
        world.history.lock().listings[number].is_stale = is_stale;
        world.history.lock().listings[number].has_age = response.headers().contains_key(AGE);
        let text = response.into_body().read_all(xml::MAX_BODY).await.ok()?;
        drop(end);
        world.history.lock().listings[number].status = Some(status.as_u16());
        if !status.is_success() {
            return None;
        }
        let page = xml::parse(&text).unwrap();
        let entries = Vec::from_iter(page.all("Contents").map(|listed| entry(world, listed)));
        assert!(
            entries.is_sorted_by(|first, second| first.key < second.key),
            "a page is out of order: {entries:?}"
        );
        assert!(
            entries.iter().all(|entry| keys.contains(&entry.key)),
            "another request's page: {entries:?}"
        );
        self.token = page.text_of("NextContinuationToken").map(String::from);
        self.keys.extend(entries.iter().map(|entry| entry.key));
        let is_truncated = page.text_of("IsTruncated") == Some("true");
        if is_truncated {
            keys.end = entries.last().unwrap().key + 1;
        }
        let listing = &mut world.history.lock().listings[number];
        listing.keys = keys;
        listing.entries = Some(entries);
        is_truncated.then_some(())
    }
}

fn entry(world: &World, listed: &Element) -> Entry {
    let field = |name| listed.text_of(name).unwrap();
    let content = Content::of_etag(field("ETag")).unwrap();
    assert_eq!(field("Size"), content.size.to_string());
    let modified = humantime::parse_rfc3339(field("LastModified")).unwrap();
    Entry {
        key: world.key_number(field("Key")).unwrap(),
        content,
        modified: modified.duration_since(date(Duration::ZERO)).unwrap().as_secs(),
    }
}
