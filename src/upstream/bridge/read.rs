//! GetObject and HeadObject.

use std::ops::Range;

use http::header::RANGE;
use http::{Method, StatusCode};

use super::headers;
use super::store::{Object, Result};
use super::{Bridge, reply};
use crate::s3::{
    Body, ByteRange, CONTENT_HEADERS, Conditions, ContentRange, Error, Request, Response, Verdict, header,
};

impl Bridge {
    pub(super) async fn get(&self, request: Request) -> Result<Response> {
        let conditions = Conditions::of(&request.headers);
        let part = headers::number(&request.query, "partNumber")?;
        let mut range = header(&request.headers, RANGE).and_then(ByteRange::parse);
        if part.is_some() && range.is_some() {
            return Err(Error::bad_request("InvalidRequest", "A read takes a Range or a partNumber, not both.").into());
        }
        let is_head = request.method == Method::HEAD;
        let may_need_no_body = conditions.if_none_match.or(conditions.if_modified_since).is_some();
        let mut layout_of = None;
        if is_head || may_need_no_body || part.is_some() {
            let object = self.store.head(&request.name).await?;
            if let Some(number) = part {
                let span = span_of_part(&object, number)?;
                range = (!span.is_empty()).then(|| ByteRange::of(&span));
                layout_of = Some(object.summary.etag.clone());
            }
            let response = answer(&request, &object, range, Body::Empty)?;
            if is_head || response.status() == StatusCode::NOT_MODIFIED {
                return Ok(response);
            }
        }
        let (object, body) = self.store.read(&request.name, range).await?;
        if layout_of.is_some_and(|etag| etag != object.summary.etag) {
            return Err(Error::unavailable("The object changed while its part was looked up.").into());
        }
        answer(&request, &object, range, body)
    }
}

fn answer(request: &Request, object: &Object, range: Option<ByteRange>, body: Body) -> Result<Response> {
    let Object { summary, description } = object;
    let mut response = reply::empty(StatusCode::OK);
    reply::set(&mut response, "etag", reply::quoted(&summary.etag));
    reply::set(&mut response, "last-modified", reply::http_date(summary.modified));
    match Conditions::of(&request.headers).evaluate(&summary.etag, Some(reply::whole_seconds(summary.modified))) {
        Verdict::Failed => return Err(Error::precondition_failed().into()),
        Verdict::NotModified => {
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            return Ok(response);
        }
        Verdict::Proceed => *response.body_mut() = body,
    }
    let mut length = summary.size;
    // Any suffix of an empty object is all of it.
    if let Some(range) = range.filter(|range| summary.size > 0 || !matches!(range, ByteRange::Suffix(_))) {
        let span = range.resolve(summary.size).ok_or_else(Error::invalid_range)?;
        length = span.end - span.start;
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        reply::set(
            &mut response,
            "content-range",
            ContentRange {
                span,
                size: summary.size,
            },
        );
    }
    reply::set(&mut response, "content-length", length);
    reply::set(&mut response, "accept-ranges", "bytes");
    reply::set(&mut response, "content-type", "binary/octet-stream");
    for (name, value) in &description.headers {
        reply::set(&mut response, name, value);
    }
    for name in CONTENT_HEADERS {
        if let Some(value) = request.query.get(&format!("response-{name}")) {
            reply::set(&mut response, name, value);
        }
    }
    if !description.tags.is_empty() {
        reply::set(&mut response, "x-amz-tagging-count", description.tags.len());
    }
    if request.query.has("partNumber") && !description.parts.is_empty() {
        reply::set(&mut response, "x-amz-mp-parts-count", part_sizes(object).count());
    }
    Ok(response)
}

fn part_sizes(object: &Object) -> impl Iterator<Item = u64> {
    let whole = object.description.parts.is_empty().then_some(object.summary.size);
    object
        .description
        .parts
        .iter()
        .flat_map(|(size, count)| std::iter::repeat_n(*size, (*count).into()))
        .chain(whole)
}

fn span_of_part(object: &Object, number: usize) -> Result<Range<u64>> {
    let index = number
        .checked_sub(1)
        .ok_or_else(|| Error::invalid_argument("Parts are numbered from 1."))?;
    let missing = || {
        Error::new(
            StatusCode::RANGE_NOT_SATISFIABLE,
            "InvalidPartNumber",
            "The object has no such part.",
        )
    };
    let size = part_sizes(object).nth(index).ok_or_else(missing)?;
    let start = part_sizes(object).take(index).fold(0, u64::saturating_add);
    Ok(start..start.saturating_add(size))
}
