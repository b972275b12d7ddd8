//! Tells the refusals that the proxy can mend from those that are the client's business.

use std::sync::Arc;
use std::time::SystemTime;

use http::header::CONTENT_LENGTH;
use http::{Method, StatusCode};

use super::clock::disagreeing_date;
use super::renewal::Doubt;
use crate::s3::{Response, header, xml};

const LARGEST_ERROR: usize = 256 << 10;
const STALE_KEYS: &[&str] = &[
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
    "TokenRefreshRequired",
    "InvalidAccessKeyId",
];

#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// The bucket is in this region.
    Region(Arc<str>),
    /// The bucket is in an opt-in region, which the answer does not name.
    OtherRegion,
    Keys(Doubt),
    /// The store's clock shows this time, which is far from the signature's.
    Time(SystemTime),
}

impl Refusal {
    /// Looks into the answer to a request that was signed for `region` at `time`, and gives it back.
    pub async fn of(response: Response, method: &Method, region: &str, time: SystemTime) -> (Response, Option<Self>) {
        if !matches!(response.status().as_u16(), 301 | 307 | 400 | 403 | 404) {
            return (response, None);
        }
        let (mut head, body) = response.into_parts();
        let body = body.read_all(LARGEST_ERROR).await.unwrap_or_else(|_| {
            // The body could not be read. The status is passed on without it, since that is still the store's answer.
            head.headers.remove(CONTENT_LENGTH);
            Default::default()
        });
        // A 404 is nothing to mend. It is read only so that reports can tell a missing bucket from a missing key.
        if head.status == StatusCode::NOT_FOUND {
            return (Response::from_parts(head, body.into()), None);
        }
        let document = xml::parse(&body).ok();
        let field = |name| document.as_ref()?.text_of(name);
        let code = field("Code").unwrap_or_default();
        let mut named = header(&head.headers, "x-amz-bucket-region");
        if named.is_none() && code == "AuthorizationHeaderMalformed" {
            named = field("Region");
        }
        // The refusal of a HEAD gives no reason, so its `Date` is all there is to go by.
        let is_mute = method == Method::HEAD && head.status.is_client_error();
        let may_be_for_time = code == "RequestTimeTooSkewed" || is_mute;
        let refusal = match named {
            Some(right) if right != region && is_region(right) && head.status != StatusCode::FORBIDDEN => {
                Some(Self::Region(right.into()))
            }
            None if code == "IllegalLocationConstraintException" => Some(Self::OtherRegion),
            _ if STALE_KEYS.contains(&code) => Some(Self::Keys(Doubt::Stated)),
            _ if may_be_for_time && let Some(date) = disagreeing_date(&head.headers, time) => Some(Self::Time(date)),
            _ if is_mute => Some(Self::Keys(Doubt::Possible)),
            _ => None,
        };
        (Response::from_parts(head, body.into()), refusal)
    }
}

/// Whether the text is safe as a region. A region becomes part of a host name, so it must not be able to name another
/// host.
pub fn is_region(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn refusal(status: u16, region: Option<&str>, body: &'static str) -> Option<Refusal> {
        let mut response = http::Response::builder().status(status).body(body.into()).unwrap();
        if let Some(region) = region {
            response
                .headers_mut()
                .insert("x-amz-bucket-region", region.parse().unwrap());
        }
        let (response, refusal) = Refusal::of(response, &Method::GET, "us-east-1", SystemTime::now()).await;
        assert_eq!(response.into_body().read_all(1000).await.unwrap(), body);
        refusal
    }

    #[tokio::test]
    async fn a_region_is_taken_only_if_it_is_another_and_names_no_host() {
        let malformed = "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>";
        assert_eq!(
            refusal(400, None, malformed).await,
            Some(Refusal::Region("eu-west-1".into()))
        );
        assert_eq!(
            refusal(301, Some("eu-west-1"), "").await,
            Some(Refusal::Region("eu-west-1".into()))
        );
        let opt_in = "<Error><Code>IllegalLocationConstraintException</Code></Error>";
        assert_eq!(refusal(400, None, opt_in).await, Some(Refusal::OtherRegion));
        assert_eq!(refusal(301, Some("us-east-1"), "").await, None);
        assert_eq!(refusal(301, Some("elsewhere.test/"), "").await, None);
    }

    #[tokio::test]
    async fn a_denial_is_not_blamed_on_old_keys() {
        let expired = refusal(400, None, "<Error><Code>ExpiredToken</Code></Error>").await;
        assert_eq!(expired, Some(Refusal::Keys(Doubt::Stated)));
        assert_eq!(
            refusal(403, None, "<Error><Code>AccessDenied</Code></Error>").await,
            None
        );
    }
}
