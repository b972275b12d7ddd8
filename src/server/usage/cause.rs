//! Why a client had to wait for the upstream.

use http::StatusCode;

use crate::proxy::Outcome;
use crate::s3::Operation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Miss,
    Revalidation,
    Listing,
    NotFound,
    Bypass,
    Write,
}

impl Cause {
    pub const ALL: [Self; 6] = [
        Self::Miss,
        Self::Revalidation,
        Self::Listing,
        Self::NotFound,
        Self::Bypass,
        Self::Write,
    ];

    /// For an object read. `None` if it did not wait.
    pub(super) fn of_read(outcome: Outcome, status: StatusCode) -> Option<Self> {
        Some(match outcome {
            Outcome::Hit => return None,
            _ if status == StatusCode::NOT_FOUND => Self::NotFound,
            Outcome::Revalidated | Outcome::Stale => Self::Revalidation,
            Outcome::Miss | Outcome::Partial => Self::Miss,
            Outcome::Bypass => Self::Bypass,
        })
    }

    /// For any other operation.
    pub(super) fn of_operation(operation: Operation, method: &http::Method) -> Self {
        match operation {
            Operation::ListObjects | Operation::ListObjectsV2 | Operation::ListObjectVersions => Self::Listing,
            Operation::SelectObjectContent => Self::Bypass,
            _ if method.is_safe() => Self::Bypass,
            _ => Self::Write,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Miss => "miss",
            Self::Revalidation => "revalidation",
            Self::Listing => "listing",
            Self::NotFound => "not_found",
            Self::Bypass => "bypass",
            Self::Write => "write",
        }
    }
}
