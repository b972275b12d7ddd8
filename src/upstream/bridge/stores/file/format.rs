//! A record as it is stored: one line of JSON.
//!
//! The fuzzer includes this file by its path, beside `metadata.rs`.

use serde::{Deserialize, Serialize};

use crate::upstream::bridge::metadata::Metadata;

pub const FORMAT: u32 = 1;

/// Seconds and nanoseconds since 1970.
pub type Time = (i64, u32);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub key: String,
    pub size: u64,
    pub modified: Time,
    /// The inode and its change time, known only once the file is in place. The ETag holds as long as they do.
    pub seal: Option<(u64, Time)>,
    pub etag: String,
    #[serde(flatten)]
    pub metadata: Metadata,
}

/// Oldest first. Lines that a crash has torn, or that have another format, are passed over.
pub fn parse(text: &[u8]) -> Vec<Record> {
    let lines = text.split(|byte| *byte == b'\n');
    let records = lines.filter_map(|line| serde_json::from_slice::<Record>(line).ok());
    records.filter(|record| record.format == FORMAT).collect()
}
