//! An object's tags.

use http::{HeaderMap, StatusCode};

use super::reply;
use crate::s3::xml::{self, Element};
use crate::s3::{Error, Query, Request, Response};
use crate::upstream::bridge::errors::Result;
use crate::upstream::bridge::metadata::Tags;
use crate::upstream::bridge::store::Store;

pub async fn get(store: &dyn Store, request: Request) -> Result<Response> {
    let mut set = Element::new("TagSet");
    for (key, value) in store.head(&request.name).await?.metadata.tags {
        set = set.with(Element::new("Tag").with_text("Key", key).with_text("Value", value));
    }
    Ok(Element::new("Tagging").with(set).into_response())
}

pub async fn put(store: &dyn Store, request: Request) -> Result<Response> {
    let document = xml::parse(&request.payload.body.read_all(xml::MAX_BODY).await?)?;
    let Some(set) = document.all("TagSet").next() else {
        return Err(xml::malformed("expected a TagSet").into());
    };
    let pairs = set.all("Tag").map(|tag| {
        let field = |name| tag.text_of(name).unwrap_or_default();
        (field("Key"), field("Value"))
    });
    store.set_tags(&request.name, checked(pairs)?).await?;
    Ok(reply::empty(StatusCode::OK))
}

pub async fn delete(store: &dyn Store, request: Request) -> Result<Response> {
    store.set_tags(&request.name, Tags::new()).await?;
    Ok(reply::empty(StatusCode::NO_CONTENT))
}

pub fn of_header(headers: &HeaderMap) -> Result<Tags, Error> {
    let Some(value) = headers.get("x-amz-tagging") else {
        return Ok(Tags::new());
    };
    checked(Query::parse(&String::from_utf8_lossy(value.as_bytes()))?.iter())
}

fn checked<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Tags, Error> {
    let mut tags = Tags::new();
    for (key, value) in pairs {
        let fits = (1..=128).contains(&key.chars().count()) && value.chars().count() <= 256 && tags.len() < 10;
        if !fits || tags.contains_key(key) {
            let rule =
                "An object has up to 10 tags, with distinct keys of 1 to 128 characters and values of up to 256.";
            return Err(Error::bad_request("InvalidTag", rule));
        }
        tags.insert(key.to_owned(), value.to_owned());
    }
    Ok(tags)
}
