//! An object's tags.

use http::{HeaderMap, StatusCode};

use super::store::{Result, Tags};
use super::{Bridge, reply};
use crate::s3::xml::{self, Element};
use crate::s3::{Error, Query, Request, Response};

impl Bridge {
    pub(super) async fn get_tags(&self, request: Request) -> Result<Response> {
        let mut set = Element::new("TagSet");
        for (key, value) in self.store.head(&request.name).await?.description.tags {
            set = set.with(Element::new("Tag").with_text("Key", key).with_text("Value", value));
        }
        Ok(Element::new("Tagging").with(set).into_response())
    }

    pub(super) async fn put_tags(&self, request: Request) -> Result<Response> {
        let document = xml::parse(&request.payload.body.read_all(xml::MAX_BODY).await?)?;
        let set = document
            .all("TagSet")
            .next()
            .ok_or_else(|| xml::malformed("expected a TagSet"))?;
        let pairs = set
            .all("Tag")
            .map(|tag| ["Key", "Value"].map(|field| tag.text_of(field).unwrap_or_default()));
        self.store
            .set_tags(&request.name, checked(pairs.map(Into::into))?)
            .await?;
        Ok(reply::empty(StatusCode::OK))
    }

    pub(super) async fn delete_tags(&self, request: Request) -> Result<Response> {
        self.store.set_tags(&request.name, Tags::new()).await?;
        Ok(reply::empty(StatusCode::NO_CONTENT))
    }
}

pub fn of_header(headers: &HeaderMap) -> std::result::Result<Tags, Error> {
    let text = headers
        .get("x-amz-tagging")
        .map(|value| String::from_utf8_lossy(value.as_bytes()));
    checked(Query::parse(&text.unwrap_or_default())?.iter())
}

fn checked<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> std::result::Result<Tags, Error> {
    let mut tags = Tags::new();
    for (key, value) in pairs {
        let fits = (1..=128).contains(&key.chars().count()) && value.chars().count() <= 256 && tags.len() < 10;
        if !fits || tags.insert(key.to_owned(), value.to_owned()).is_some() {
            let rule =
                "An object has up to 10 tags, with distinct keys of 1 to 128 characters and values of up to 256.";
            return Err(Error::bad_request("InvalidTag", rule));
        }
    }
    Ok(tags)
}
