//! PutObject, CopyObject and the two deletes.

use std::time::SystemTime;

use futures_util::{StreamExt, stream};
use http::StatusCode;

use super::store::{Condition, Draft, Object, Result, Written};
use super::{Bridge, headers, intake, reply};
use crate::s3::xml::{self, Element};
use crate::s3::{Body, ByteRange, Conditions, Error, Name, Request, Response, Verdict, copy, header};
use crate::upstream::Failure;

/// How many keys of one batch are deleted at a time.
pub const PARALLEL_DELETES: usize = 16;

impl Bridge {
    pub(super) async fn put(&self, mut request: Request) -> Result<Response> {
        let (description, condition) = (
            headers::description(&request.headers)?,
            headers::condition(&request.headers)?,
        );
        let (size, body) = intake::upload(&mut request)?;
        let draft = Draft {
            size,
            description,
            condition,
            etag: None,
        };
        Ok(stored(&self.store.write(&request.name, draft, body).await?))
    }

    pub(super) async fn copy(&self, request: Request) -> Result<Response> {
        let (asked, condition) = (
            headers::description(&request.headers)?,
            headers::condition(&request.headers)?,
        );
        let replaces_metadata = copy::replaces(&request.headers, "x-amz-metadata-directive")?;
        let replaces_tags = copy::replaces(&request.headers, "x-amz-tagging-directive")?;
        let _turn = self.transfers.acquire().await;
        let (
            source,
            Object {
                summary,
                mut description,
            },
            body,
        ) = self.open_source(&request, None).await?;
        let is_in_place = source == request.name;
        if is_in_place && !replaces_metadata {
            return Err(Error::bad_request("InvalidRequest", "A copy onto itself must replace the metadata.").into());
        }
        if replaces_metadata {
            description.headers = asked.headers;
        }
        if replaces_tags {
            description.tags = asked.tags;
        }
        if !is_in_place {
            description.parts.clear();
        }
        let size = copy::check_size(summary.size)?;
        // A copy onto itself must not bring the old bytes back over a write that came meanwhile.
        let is_guarded = is_in_place && matches!(condition, Condition::Always | Condition::Present);
        let condition = if is_guarded {
            Condition::Matches(summary.etag.clone())
        } else {
            condition
        };
        let etag = (!description.parts.is_empty()).then_some(summary.etag);
        let draft = Draft {
            size,
            description,
            condition,
            etag,
        };
        match self
            .store
            .write(&request.name, draft, intake::exactly(size, body))
            .await
        {
            Err(failure) if is_guarded && failure.error.status == StatusCode::PRECONDITION_FAILED => Err(Error::new(
                StatusCode::CONFLICT,
                "OperationAborted",
                "The object changed during the copy.",
            )
            .into()),
            written => Ok(copied("CopyObjectResult", &written?)),
        }
    }

    /// Opens what a copy reads, if the conditions on it hold.
    pub(super) fn open_source(
        &self,
        request: &Request,
        range: Option<ByteRange>,
    ) -> impl Future<Output = Result<(Name, Object, Body)>> + Send {
        let (source, headers) = (request.copy_source(), &request.headers);
        async move {
            let source = source?.ok_or_else(|| Error::invalid_argument("A copy needs a source."))?;
            headers::check_version(source.version_id.as_deref())?;
            self.check_key(source.name.key())?;
            let (object, body) = self.store.read(&source.name, range).await?;
            let conditions = Conditions {
                if_match: header(headers, "x-amz-copy-source-if-match"),
                if_none_match: header(headers, "x-amz-copy-source-if-none-match"),
                if_modified_since: header(headers, "x-amz-copy-source-if-modified-since"),
                if_unmodified_since: header(headers, "x-amz-copy-source-if-unmodified-since"),
            };
            match conditions.evaluate(
                &object.summary.etag,
                Some(reply::whole_seconds(object.summary.modified)),
            ) {
                Verdict::Proceed => Ok((source.name, object, body)),
                Verdict::NotModified | Verdict::Failed => Err(Error::precondition_failed().into()),
            }
        }
    }

    pub(super) async fn delete(&self, request: Request) -> Result<Response> {
        let condition = headers::condition(&request.headers)?;
        if condition == Condition::Absent {
            return Err(headers::unsupported("If-None-Match on a delete").into());
        }
        self.store.delete(&request.name, &condition).await?;
        Ok(reply::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn delete_many(&self, request: Request) -> Result<Response> {
        let document = xml::parse(&request.payload.body.read_all(xml::MAX_BODY).await?)?;
        let keys = xml::keys_to_delete(&document)?;
        let bucket = request.name.bucket();
        self.store.check_bucket(bucket).await?;
        let deletes: Vec<_> = document
            .all("Object")
            .map(|object| self.delete_one(bucket, object))
            .collect();
        let outcomes: Vec<_> = stream::iter(deletes).buffered(PARALLEL_DELETES).collect().await;
        let is_quiet = document
            .text_of("Quiet")
            .is_some_and(|text| text.trim().eq_ignore_ascii_case("true"));
        let mut result = Element::new("DeleteResult");
        for (key, outcome) in keys.into_iter().zip(outcomes) {
            match outcome {
                Ok(()) if is_quiet => {}
                Ok(()) => result.children.push(Element::new("Deleted").with_text("Key", key)),
                Err(failure) if failure.may_land => return Err(failure),
                Err(Failure { error, .. }) => {
                    let entry = Element::new("Error").with_text("Key", key);
                    result
                        .children
                        .push(entry.with_text("Code", error.code).with_text("Message", error.message));
                }
            }
        }
        Ok(result.into_response())
    }

    async fn delete_one(&self, bucket: &str, object: &Element) -> Result<()> {
        let name = Name::new(bucket, object.text_of("Key").unwrap_or_default())?;
        self.check_key(name.key())?;
        headers::check_version(object.text_of("VersionId").filter(|version| !version.is_empty()))?;
        if object.text_of("Size").or(object.text_of("LastModifiedTime")).is_some() {
            return Err(headers::unsupported("conditions on size or time").into());
        }
        self.store
            .delete(
                &name,
                &object.text_of("ETag").map(headers::matching).unwrap_or_default(),
            )
            .await
    }
}

pub fn stored(written: &Written) -> Response {
    let mut response = reply::empty(StatusCode::OK);
    reply::set(&mut response, "etag", reply::quoted(&written.etag));
    if let Some(modified) = written.modified {
        reply::set(&mut response, "last-modified", reply::http_date(modified));
    }
    response
}

pub fn copied(root: &str, written: &Written) -> Response {
    let modified = reply::xml_date(written.modified.unwrap_or_else(SystemTime::now));
    Element::new(root)
        .with_text("LastModified", modified)
        .with_text("ETag", reply::quoted(&written.etag))
        .into_response()
}
