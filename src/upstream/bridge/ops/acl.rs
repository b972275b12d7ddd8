//! The one ACL that every bucket and object has: its owner may do anything.

use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};

use super::reply::{self, OWNER};
use crate::s3::xml::{self, Element};
use crate::s3::{Name, Request, Response};
use crate::upstream::bridge::errors::{Result, unsupported};
use crate::upstream::bridge::store::Store;

/// SDKs read a grantee's kind from an attribute, which an [`Element`] cannot have.
const GRANTEE: &str = r#"<Grantee xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="CanonicalUser">"#;

pub async fn get(store: &dyn Store, request: Request) -> Result<Response> {
    check_exists(store, &request.name).await?;
    let grant = Element::new("Grant")
        .with(reply::account("Grantee"))
        .with_text("Permission", "FULL_CONTROL");
    let policy = Element::new("AccessControlPolicy")
        .with(reply::account("Owner"))
        .with(Element::new("AccessControlList").with(grant));
    let document = policy.to_document().replace("<Grantee>", GRANTEE);
    let mut response = reply::empty(StatusCode::OK);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/xml"));
    headers.insert(CONTENT_LENGTH, document.len().into());
    Ok(response.map(|_| document.into()))
}

/// Takes that ACL alone, which tools write back after a copy. A canned one has been checked with the other headers.
pub async fn put(store: &dyn Store, request: Request) -> Result<Response> {
    let body = request.payload.body.read_all(xml::MAX_BODY).await?;
    let is_canned = body.is_empty() && request.headers.contains_key("x-amz-acl");
    if !is_canned && !grants_to_the_owner_alone(&xml::parse(&body)?) {
        return Err(unsupported("access control lists").into());
    }
    check_exists(store, &request.name).await?;
    Ok(reply::empty(StatusCode::OK))
}

fn grants_to_the_owner_alone(policy: &Element) -> bool {
    let lists = policy.all("AccessControlList");
    let grants: Vec<_> = lists.flat_map(|list| list.all("Grant")).collect();
    let [grant] = grants[..] else { return false };
    let grantee = grant.all("Grantee").next().and_then(|grantee| grantee.text_of("ID"));
    grantee == Some(OWNER) && grant.text_of("Permission") == Some("FULL_CONTROL")
}

async fn check_exists(store: &dyn Store, name: &Name) -> Result<()> {
    if name.key().is_empty() {
        store.check_bucket(name.bucket()).await
    } else {
        store.head(name).await.map(drop)
    }
}
