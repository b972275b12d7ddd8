//! What a plain file cannot say: its ETag, headers and tags. `docs/stores.md` defines the format.
//!
//! A record names the file that it is about by that file's stamp, and is durable before the file takes its place. So
//! one rename commits both, and a file that another program has written matches no record.

use std::fs::File;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::folder::{Folder, Stamp, Time, system_time};
use crate::upstream::bridge::store::{Description, OWN_FOLDER, Object, Summary};

pub const RECORDS: [&str; 2] = [OWN_FOLDER, "meta"];
pub const LOCK: &str = "lock";
const FORMAT: u32 = 1;
/// Three records of 10,000 parts of different sizes fit.
const MAX_FILE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub key: String,
    size: u64,
    modified: Time,
    /// The inode and its change time, known only once the file is in place. The ETag holds as long as they do.
    seal: Option<(u64, Time)>,
    etag: String,
    #[serde(flatten)]
    pub description: Description,
}

impl Record {
    pub fn new(key: &str, stamp: &Stamp, etag: String, description: Description) -> Self {
        let (size, modified) = (stamp.size, stamp.modified);
        Self {
            format: FORMAT,
            key: key.to_owned(),
            size,
            modified,
            seal: None,
            etag,
            description,
        }
    }

    pub fn sealed(self, stamp: &Stamp) -> Self {
        Self {
            seal: Some((stamp.inode, stamp.changed)),
            ..self
        }
    }

    pub fn describes(&self, stamp: &Stamp) -> bool {
        (self.size, self.modified) == (stamp.size, stamp.modified)
    }

    pub fn vouches_for(&self, stamp: &Stamp) -> bool {
        self.describes(stamp) && self.seal == Some((stamp.inode, stamp.changed))
    }

    pub fn append_to(&self, mut file: &File) -> io::Result<()> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        file.write_all(&line)
    }
}

/// The folder under [`RECORDS`], and the file in it, that hold a key's records.
pub fn place_of(key: &str) -> (String, String) {
    let mut shard = hex::encode(Sha256::digest(key));
    let name = shard.split_off(2);
    (shard, name)
}

/// Oldest first. Lines that a crash has torn, or that have another format, are passed over.
pub fn read(shard: &Folder, name: &str) -> io::Result<Vec<Record>> {
    let mut text = Vec::new();
    if let Some((file, _)) = shard.file(name)? {
        file.take(MAX_FILE).read_to_end(&mut text)?;
    }
    let records = text
        .split(|byte| *byte == b'\n')
        .filter_map(|line| serde_json::from_slice::<Record>(line).ok());
    Ok(records.filter(|record| record.format == FORMAT).collect())
}

pub fn about(records: Vec<Record>, stamp: &Stamp) -> Option<Record> {
    records
        .into_iter()
        .filter(|record| record.describes(stamp))
        .max_by_key(|record| record.vouches_for(stamp))
}

/// The object that a file is.
pub fn object(stamp: &Stamp, record: Option<Record>) -> Object {
    let etag = record
        .as_ref()
        .filter(|record| record.vouches_for(stamp))
        .map(|record| record.etag.clone());
    let etag = etag.unwrap_or_else(|| etag_of(stamp));
    let summary = Summary {
        etag,
        size: stamp.size,
        modified: system_time(stamp.modified),
    };
    Object {
        summary,
        description: record.map(|record| record.description).unwrap_or_default(),
    }
}

/// The `-1` tells clients that it is not the MD5 of the bytes.
fn etag_of(
    Stamp {
        inode,
        size,
        modified,
        changed,
        ..
    }: &Stamp,
) -> String {
    let text = format!(
        "{inode} {size} {}.{} {}.{}",
        modified.0, modified.1, changed.0, changed.1
    );
    format!("{}-1", hex::encode(&Sha256::digest(text)[..16]))
}
