//! What is kept beside an object's bytes. Its JSON is part of the stored format: a new field must be optional.
//!
//! The fuzzer includes this file by its path, so it imports nothing from the crate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const USER_METADATA: &str = "x-amz-meta-";

pub type Tags = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    /// Content headers and `x-amz-meta-*`, by their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub tags: Tags,
    /// The parts that it was uploaded in, as runs of (size, count).
    pub parts: Vec<(u64, u16)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Checksum>,
    /// A digest of the CompleteMultipartUpload that made it, by which a repetition of that request is recognised.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    /// In lower case, as it follows `x-amz-checksum-`.
    pub algorithm: String,
    /// In base64. A composite checksum ends in `-` and the number of parts.
    pub value: String,
}
