//! Errors as S3 spells them.

use std::borrow::Cow;

use http::StatusCode;

use super::{Response, xml};

type Text = Cow<'static, str>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Error {
    pub status: StatusCode,
    pub code: Text,
    pub message: Text,
}

/// Whether a status speaks of the store's own state, and not of the request.
pub fn is_outage(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}

/// Whether the body of a 404 says that the whole bucket is missing. 404s are frequent, so this does not parse it.
pub fn is_about_a_missing_bucket(body: &[u8]) -> bool {
    memchr::memmem::find(body, b">NoSuchBucket</Code>").is_some()
}

impl Error {
    pub fn new(status: StatusCode, code: impl Into<Text>, message: impl Into<Text>) -> Self {
        Self {
            status,
            code: code.into(),
            message: message.into(),
        }
    }

    pub fn bad_request(code: &'static str, message: impl Into<Text>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    pub fn invalid_argument(message: impl Into<Text>) -> Self {
        Self::bad_request("InvalidArgument", message)
    }

    pub fn wrong_length() -> Self {
        Self::bad_request("IncompleteBody", "The body does not have its declared length.")
    }

    pub fn access_denied(message: impl Into<Text>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "AccessDenied", message)
    }

    pub fn no_such_bucket(message: impl Into<Text>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NoSuchBucket", message)
    }

    pub fn bucket_exists() -> Self {
        Self::new(
            StatusCode::CONFLICT,
            "BucketAlreadyOwnedByYou",
            "The bucket exists already.",
        )
    }

    pub fn no_such_key() -> Self {
        Self::new(StatusCode::NOT_FOUND, "NoSuchKey", "The specified key does not exist.")
    }

    pub fn precondition_failed() -> Self {
        Self::new(
            StatusCode::PRECONDITION_FAILED,
            "PreconditionFailed",
            "A condition of the request does not hold.",
        )
    }

    pub fn invalid_range() -> Self {
        Self::new(
            StatusCode::RANGE_NOT_SATISFIABLE,
            "InvalidRange",
            "The requested range is not satisfiable.",
        )
    }

    pub fn internal(message: impl Into<Text>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalError", message)
    }

    pub fn not_implemented(message: impl Into<Text>) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, "NotImplemented", message)
    }

    pub fn unavailable(message: impl Into<Text>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
    }

    pub fn slow_down() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "SlowDown",
            "The proxy has no room for this request right now.",
        )
    }

    /// Reads the error out of another server's answer; the status stands in where the body names none.
    pub fn from_reply(status: StatusCode, body: &[u8]) -> Self {
        let document = xml::parse(body).ok();
        let field = |name| Some(document.as_ref()?.text_of(name)?.to_owned());
        let reason = status.canonical_reason().unwrap_or("Error");
        let code = field("Code").unwrap_or_else(|| reason.replace(' ', ""));
        Self::new(
            status,
            code,
            field("Message").unwrap_or_else(|| format!("The upstream answered {status}.")),
        )
    }

    pub fn into_response(self) -> Response {
        let document = xml::Element::new("Error")
            .with_text("Code", &self.code)
            .with_text("Message", &self.message);
        let mut response = document.into_response();
        *response.status_mut() = self.status;
        response
    }
}
