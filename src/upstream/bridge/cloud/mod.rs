//! `gs://` and `az://`, over their HTTP APIs.
//!
//! object_store finds the credentials and signs. The requests are made here, because its own cannot name a `folder/`
//! marker, stream a body, or put a condition on a delete or on a large upload.

mod azure;
mod gcs;
mod link;
mod objects;

use std::time::SystemTime;

use async_trait::async_trait;
use http::{HeaderMap, Method, StatusCode};

pub use self::azure::Azure;
pub use self::gcs::Gcs;
use self::link::{Call, Reply};
use super::headers::unsupported;
use super::page::Page;
use super::store::{self, Condition, Description, Draft, Object, Result, Store, Summary, Tags, Written};
use crate::s3::{Body, ByteRange, Error, Name};

/// How often a read starts over because its object changed between two requests.
const READ_ATTEMPTS: usize = 3;

/// What the two clouds do differently.
#[async_trait]
pub trait Dialect: Send + Sync {
    /// What the names of metadata headers start with.
    const METADATA: &'static str;
    const NAMES_ARE_IDENTIFIERS: bool;
    const HAS_SUFFIX_RANGES: bool;

    fn bucket(&self) -> &str;
    /// Any status is `Ok`.
    async fn send(&self, call: Call) -> Result<Reply>;
    /// The request header that sets a content header, if the store keeps that one by itself.
    fn content_header(name: &str) -> Option<String>;
    fn check_key(key: &str) -> std::result::Result<(), Error>;
    /// The headers that make a write or delete hold to `condition`.
    async fn precondition(&self, key: &str, condition: &Condition) -> Result<HeaderMap>;
    async fn put(&self, key: &str, headers: HeaderMap, size: u64, body: Body) -> Result<Reply>;
    /// Up to `count` entries from the page's floor, or from `token`, on; and the token for more.
    async fn list(&self, page: &Page, count: usize, token: Option<&str>) -> Result<(Entries, Option<String>)>;
}

/// Objects in the store's order, and common prefixes, which have no summary.
pub type Entries = Vec<(String, Option<Summary>)>;

pub struct Cloud<D> {
    dialect: D,
    /// Credentials may reach no further than this.
    prefix: String,
}

impl<D: Dialect> Cloud<D> {
    pub fn new(dialect: D, prefix: &str) -> Self {
        Self {
            dialect,
            prefix: prefix.to_owned(),
        }
    }

    fn check_name(&self, bucket: &str) -> Result<()> {
        Ok((bucket == self.dialect.bucket())
            .then_some(())
            .ok_or_else(store::no_such_bucket)?)
    }

    fn key_of<'a>(&self, name: &'a Name) -> Result<&'a str> {
        self.check_name(name.bucket()).map(|()| name.key())
    }

    /// `None` if the object is not the one that the range was worked out for.
    async fn try_read(&self, name: &Name, range: Option<ByteRange>) -> Result<Option<(Object, Body)>> {
        let wanted = |object: &Object| range.unwrap_or(ByteRange::From(0)).resolve(object.summary.size);
        let mut asked = range;
        if matches!(range, Some(ByteRange::Suffix(_))) && !D::HAS_SUFFIX_RANGES {
            let object = self.head(name).await?;
            let Some(span) = wanted(&object) else {
                return Ok(Some((object, Body::Empty)));
            };
            asked = Some(ByteRange::of(&span));
        }
        let mut call = Call::new(Method::GET, self.key_of(name)?);
        if let Some(range) = asked {
            call.set("range", range)?;
        }
        let reply = self.dialect.send(call).await?;
        if reply.status == StatusCode::RANGE_NOT_SATISFIABLE || reply.is_success() && objects::span_of(&reply).is_none()
        {
            let object = self.head(name).await?;
            return Ok(wanted(&object).is_none().then_some((object, Body::Empty)));
        }
        let reply = reply.accepted().await?;
        let object = objects::read::<D>(&reply)?;
        Ok(match wanted(&object) {
            None => Some((object, Body::Empty)),
            span => (span == objects::span_of(&reply).map(|found| found.span)).then_some((object, reply.body)),
        })
    }

    /// Stores refuse with 404, 409 or 412 as they please. S3 says 404 if the object is missing, and otherwise 412.
    async fn judge(&self, name: &Name, condition: &Condition, reply: Reply) -> Result<Reply> {
        let failure = match reply.accepted().await {
            Err(failure) if failure.error.status == StatusCode::PRECONDITION_FAILED => failure,
            other => return other,
        };
        if matches!(condition, Condition::Matches(_) | Condition::Present) {
            self.head(name).await?;
        }
        Err(failure)
    }
}

#[async_trait]
impl<D: Dialect> Store for Cloud<D> {
    async fn buckets(&self) -> Result<Vec<(String, SystemTime)>> {
        self.check_bucket(self.dialect.bucket()).await?;
        Ok(vec![(self.dialect.bucket().to_owned(), SystemTime::UNIX_EPOCH)])
    }

    async fn check_bucket(&self, bucket: &str) -> Result<()> {
        self.check_name(bucket)?;
        self.dialect.list(&Page::of(&self.prefix, ""), 1, None).await.map(drop)
    }

    async fn create_bucket(&self, bucket: &str) -> Result<()> {
        match self.check_bucket(bucket).await {
            Ok(()) => Err(Error::bucket_exists().into()),
            Err(failure) if failure.error.status == StatusCode::NOT_FOUND => Err(unsupported("making buckets").into()),
            Err(failure) => Err(failure),
        }
    }

    async fn delete_bucket(&self, _: &str) -> Result<()> {
        Err(unsupported("deleting buckets").into())
    }

    fn check_key(&self, key: &str) -> std::result::Result<(), Error> {
        if key.split('/').any(|segment| segment == "." || segment == "..") {
            return Err(store::unfit_key("its URL would lose the `.` or `..` segment"));
        }
        D::check_key(key)
    }

    async fn head(&self, name: &Name) -> Result<Object> {
        objects::read::<D>(
            &self
                .dialect
                .send(Call::new(Method::HEAD, self.key_of(name)?))
                .await?
                .accepted()
                .await?,
        )
    }

    async fn read(&self, name: &Name, range: Option<ByteRange>) -> Result<(Object, Body)> {
        for _ in 0..READ_ATTEMPTS {
            if let Some(found) = self.try_read(name, range).await? {
                return Ok(found);
            }
        }
        Err(Error::unavailable("The store does not send the range that was asked for.").into())
    }

    async fn write(&self, name: &Name, draft: Draft, mut body: Body) -> Result<Written> {
        let key = self.key_of(name)?;
        let mut headers = objects::headers::<D>(&draft.description)?;
        // With no bytes to withhold, the request's head alone would commit it.
        if draft.size == 0 {
            body = body.read_all(0).await?.into();
        }
        headers.extend(self.dialect.precondition(key, &draft.condition).await?);
        let reply = self.dialect.put(key, headers, draft.size, body).await?;
        objects::written(&self.judge(name, &draft.condition, reply).await?)
    }

    async fn delete(&self, name: &Name, condition: &Condition) -> Result<()> {
        let mut call = Call::new(Method::DELETE, self.key_of(name)?);
        call.headers = self.dialect.precondition(name.key(), condition).await?;
        match self.judge(name, condition, self.dialect.send(call).await?).await {
            Err(failure) if store::is_missing_key(&failure) => Ok(condition.check(None)?),
            other => other.map(drop),
        }
    }

    async fn list(&self, bucket: &str, mut page: Page) -> Result<Page> {
        self.check_name(bucket)?;
        let start = Page {
            delimiter: page.delimiter.clone(),
            ..Page::of(&page.prefix, &page.after)
        };
        // The store may repeat the floor and show our own folder, and one more entry tells that the page is not the last.
        let (mut count, mut token) = (page.limit + 3, None);
        loop {
            let (mut entries, next) = self.dialect.list(&start, count, token.as_deref()).await?;
            let is_ordered = entries
                .iter()
                .filter(|(_, summary)| summary.is_some())
                .is_sorted_by_key(|(key, _)| key);
            entries.sort_by(|(one, _), (other, _)| one.cmp(other));
            entries.into_iter().for_each(|(key, summary)| page.offer(&key, summary));
            if !is_ordered && (page.is_truncated || next.is_some()) {
                return Err(unsupported("paging through keys that it does not sort by their bytes").into());
            }
            page.is_truncated |= page.entries.len() >= page.limit && next.is_some();
            if page.is_truncated || next.is_none() {
                return Ok(page);
            }
            if next == token {
                return Err(Error::unavailable("The store's listing does not advance.").into());
            }
            (count, token) = (super::page::MAX_ENTRIES, next);
        }
    }

    fn check_description(&self, description: &Description) -> Result<()> {
        objects::headers::<D>(description).map(drop)
    }

    async fn set_tags(&self, _: &Name, _: Tags) -> Result<()> {
        Err(unsupported("tags").into())
    }
}
