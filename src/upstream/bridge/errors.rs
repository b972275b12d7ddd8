//! The refusals that operations and stores share.

use http::StatusCode;

use crate::s3::Error;
use crate::upstream::Failure;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::not_implemented(format!(
        "This bucket is not in an S3 store, and has no support for {what}."
    ))
}

pub fn invalid_key(why: &str) -> Error {
    Error::invalid_argument(format!("This store cannot hold the key: {why}."))
}

pub fn no_such_bucket() -> Error {
    Error::no_such_bucket("The specified bucket does not exist.")
}

pub fn bucket_not_empty() -> Error {
    Error::new(StatusCode::CONFLICT, "BucketNotEmpty", "The bucket is not empty.")
}

pub fn invalid_part() -> Error {
    Error::bad_request(
        "InvalidPart",
        "A part was not uploaded, or has another ETag or checksum.",
    )
}

pub fn is_missing_key(failure: &Failure) -> bool {
    failure.error.code == "NoSuchKey"
}

/// `None` in place of NoSuchKey.
pub fn optional<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(failure) if is_missing_key(&failure) => Ok(None),
        other => other.map(Some),
    }
}
