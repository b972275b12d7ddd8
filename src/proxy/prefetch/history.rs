//! What clients did lately, by file, table and listing, in bounded memory.

use std::collections::{HashMap, VecDeque};

use super::backoff::Backoff;
use super::columns::{Columns, Progress};
use super::order::Order;
use super::sequence::Streams;
use crate::cache::Moment;
use crate::cache::span::Span;
use crate::s3::{Listing, Name, Version};

const MAX_FILES: usize = 2048;
/// Of all remembered Parquet files together: 8 MiB.
const MAX_CHUNKS: usize = 250_000;
const MAX_TABLES: usize = 1024;
const MAX_SCANS: usize = 32;
/// Of all remembered listings together: about 150,000 files.
const MAX_LISTED_BYTES: usize = 16 << 20;
const KINDS_PER_LISTING: usize = 4;

#[derive(Debug, Default)]
pub struct File {
    pub version: Option<Version>,
    pub streams: Streams,
    pub footer: Footer,
    /// The lowest offset read beyond the footer, and how many bytes were.
    pub data_read: Option<(u64, u64)>,
    /// Its tail was fetched on a bet that is still open.
    pub has_tail_bet: bool,
    pub has_stream_bet: bool,
    /// The columns that a scan is expected to read of it.
    pub expected: Columns,
}

#[derive(Debug, Default)]
pub enum Footer {
    #[default]
    Unasked,
    /// On its way, or of no use. Holds the first reads, to be played once it is here.
    Asked(Vec<Span>),
    Parsed(Progress),
}

impl File {
    pub fn progress(&mut self) -> Option<&mut Progress> {
        match &mut self.footer {
            Footer::Parsed(progress) => Some(progress),
            _ => None,
        }
    }
}

/// The files under one folder, partitions included. They tend to be read alike.
#[derive(Debug, Default)]
pub struct Table {
    /// How much of a file's end the last one opened needed: its footer, and its data if that was read densely.
    pub footer: u64,
    pub dense_tail: u64,
    pub tails: Backoff,
    pub streams: Backoff,
}

/// A listing's files of one extension. Engines read those, and pass over markers and checksum files.
#[derive(Debug)]
pub struct Scan {
    scope: String,
    extension: String,
    pub order: Order,
    /// When its first page was asked for.
    pub listed: Moment,
    bytes: usize,
}

#[derive(Default)]
pub struct History {
    files: HashMap<String, File>,
    arrivals: VecDeque<String>,
    chunks: usize,
    tables: HashMap<String, Table>,
    /// Latest last.
    pub scans: VecDeque<Scan>,
}

impl History {
    /// The records of a name, made if need be.
    pub fn of(&mut self, name: &Name) -> (&mut File, &mut Table) {
        if !self.files.contains_key(name.as_str()) {
            self.shrink();
            self.arrivals.push_back(name.as_str().to_owned());
        }
        let folder = name.folder();
        let table = folder
            .find('=')
            .and_then(|at| folder[..at].rfind('/'))
            .map_or(folder, |slash| &folder[..=slash]);
        if self.tables.len() == MAX_TABLES && !self.tables.contains_key(table) {
            self.tables.clear();
        }
        (
            self.files.entry(name.as_str().to_owned()).or_default(),
            self.tables.entry(table.to_owned()).or_default(),
        )
    }

    pub fn known(&mut self, name: &Name) -> Option<&mut File> {
        self.files.get_mut(name.as_str())
    }

    pub fn set_footer(&mut self, name: &Name, footer: Footer) -> Footer {
        let chunks = |footer: &Footer| {
            if let Footer::Parsed(progress) = footer {
                progress.chunks()
            } else {
                0
            }
        };
        self.shrink();
        self.chunks += chunks(&footer);
        let old = std::mem::replace(&mut self.of(name).0.footer, footer);
        self.chunks -= chunks(&old);
        old
    }

    fn shrink(&mut self) {
        while self.files.len() >= MAX_FILES || self.chunks > MAX_CHUNKS {
            let Some(oldest) = self.arrivals.pop_front() else {
                return;
            };
            if let Some(File {
                footer: Footer::Parsed(progress),
                ..
            }) = self.files.remove(&oldest)
            {
                self.chunks -= progress.chunks();
            }
        }
    }

    /// The latest scan that lists `name`, and its position there.
    pub fn place(&self, name: &Name) -> Option<(usize, usize)> {
        let candidates = self
            .scans
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, scan)| name.as_str().starts_with(&scan.scope));
        candidates
            .filter_map(|(index, scan)| Some((index, scan.order.position(name)?)))
            .next()
    }

    /// Takes in a page of a listing of `scope`, which was asked for at `sent`.
    pub fn listed(&mut self, scope: &str, listing: &Listing, continues: bool, sent: Moment) {
        // Engines list again between reading a schema and scanning, which must not end the run that has begun.
        let has_just_begun = |scan: &Scan| scan.order.opened() == 1;
        self.scans
            .retain(|scan| scan.scope != scope || continues || has_just_begun(scan));
        let mut bytes: usize = self.scans.iter().map(|scan| scan.bytes).sum();
        for listed in &listing.objects {
            let Some(version) = listed.version.as_ref().filter(|version| version.size > 0) else {
                continue;
            };
            let weight = listed.name.as_str().len() + 64;
            while bytes + weight > MAX_LISTED_BYTES {
                let Some(oldest) = self.scans.iter().position(|scan| scan.scope != scope) else {
                    return;
                };
                bytes -= self.scans.remove(oldest).map_or(0, |scan| scan.bytes);
            }
            let Some(scan) = self.scan_for(scope, extension(listed.name.key()), sent) else {
                continue;
            };
            scan.order.push(listed.name.clone(), version.size);
            (scan.bytes, bytes) = (scan.bytes + weight, bytes + weight);
        }
    }

    fn scan_for(&mut self, scope: &str, extension: &str, sent: Moment) -> Option<&mut Scan> {
        if let Some(index) = self
            .scans
            .iter()
            .rposition(|scan| scan.scope == scope && scan.extension == extension)
        {
            return self.scans.get_mut(index);
        }
        let kinds = || self.scans.iter().enumerate().filter(|(_, scan)| scan.scope == scope);
        if kinds().count() >= KINDS_PER_LISTING {
            // A lone README or marker gives way.
            let (lone, _) = kinds().find(|(_, scan)| scan.order.files().len() == 1)?;
            self.scans.remove(lone);
        } else if self.scans.len() == MAX_SCANS {
            self.scans.pop_front();
        }
        let (scope, extension) = (scope.to_owned(), extension.to_owned());
        self.scans.push_back(Scan {
            scope,
            extension,
            order: Order::default(),
            listed: sent,
            bytes: 0,
        });
        self.scans.back_mut()
    }
}

/// Empty where what follows the last dot is a shard's number or no extension at all.
fn extension(key: &str) -> &str {
    let is_kind =
        |text: &&str| text.len() <= 12 && !text.contains('/') && text.bytes().filter(u8::is_ascii_digit).count() < 2;
    key.rsplit_once('.')
        .map(|(_, extension)| extension)
        .filter(is_kind)
        .unwrap_or_default()
}
