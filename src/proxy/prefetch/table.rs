//! What is remembered of how a table, and each of its files, is read.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::format::Format;
use super::predict::columns::{ColumnScan, Columns};
use super::predict::coverage::Coverage;
use super::predict::sequence::Streams;
use super::predict::unlisted::{SCAN_TTL, Unlisted};
use super::scheduler::Account;
use crate::cache::span::Span;
use crate::s3::{ByteRange, Name};

/// Holds most footers and headers, and is what most engines ask for first.
pub const INDEX: u64 = 64 << 10;
const MAX_UPCOMING: usize = 128;

/// One version of an object that is read in parts.
#[derive(Default)]
pub struct File {
    /// Set once its footer has been fetched, or found to be none.
    pub footer_read: OnceCell<()>,
    pub state: Mutex<FileState>,
}

#[derive(Default)]
pub struct FileState {
    pub streams: Streams,
    pub columns: Option<ColumnScan>,
    /// Reads that came before the footer was understood.
    pub early_reads: Vec<Span>,
    pub is_footer_asked: bool,
    pub has_data_read: bool,
    pub coverage: Coverage,
    pub reads: u32,
}

/// The objects under one directory, with its partitions. They tend to be read alike.
#[derive(Default)]
pub struct Table {
    pub account: Arc<Account>,
    pub state: Mutex<TableState>,
}

#[derive(Default)]
pub struct TableState {
    /// For names that do not tell.
    pub format: Format,
    /// How much of the last file's end its client and its footer needed.
    pub tail: Option<u64>,
    /// How the last file was opened, if that is worth doing ahead.
    pub opening: Option<ByteRange>,
    /// The size of the last small file, if its client read much of it.
    pub dense: Option<u64>,
    /// A scan passed over a file that it had opened, so it picks files by their statistics.
    pub has_skipped: bool,
    /// How far the last stream went.
    pub streamed: u64,
    /// The Parquet files whose data was read last, latest last.
    pub scanned: VecDeque<Arc<File>>,
    pub scanned_at: Option<Instant>,
    /// Parquet files that are open or predicted, and whose data has not been read. With the columns asked for so far.
    pub upcoming: VecDeque<(Name, Columns)>,
    /// What was fetched on a HEAD and has not been read.
    pub headed: VecDeque<u64>,
    pub unlisted: Unlisted,
}

impl Table {
    pub fn format_of(&self, name: &Name) -> Format {
        match Format::of(name.key()) {
            Format::Unknown if !name.key().ends_with('/') => self.state.lock().format,
            known => known,
        }
    }

    pub fn tail(&self) -> u64 {
        self.state.lock().tail.unwrap_or(INDEX)
    }

    /// Enough for a whole file, where the last one was small and much read.
    pub fn dense_size(&self) -> Option<u64> {
        self.state.lock().dense.map(|size| size + size / 8)
    }

    /// How much of a file's end to fetch when it is opened: all of it, where its neighbours were small and much read.
    pub fn reach(&self) -> u64 {
        self.dense_size()
            .filter(|size| self.account.try_spend(*size))
            .unwrap_or(0)
            .max(self.tail())
    }

    /// Notes a Parquet file whose data a client is likely to read.
    pub fn expect_file(&self, name: &Name) {
        let upcoming = &mut self.state.lock().upcoming;
        if upcoming.len() < MAX_UPCOMING && !upcoming.iter().any(|(each, _)| each == name) {
            upcoming.push_back((name.clone(), Columns::new()));
        }
    }

    /// A new query begins.
    pub fn forget_scan(&self) {
        let mut state = self.state.lock();
        state.scanned.clear();
        state.upcoming.clear();
        state.has_skipped = false;
    }

    /// The columns of the files that were last read through, and how many those are.
    pub fn scanned_columns(&self) -> (Columns, usize) {
        let mut state = self.state.lock();
        if state.scanned_at.take_if(|at| at.elapsed() > SCAN_TTL).is_some() {
            state.scanned.clear();
        }
        let mut columns = Columns::new();
        let mut depth = 0usize;
        for file in state.scanned.iter().rev() {
            if let Some(scan) = file.state.lock().columns.as_ref().filter(|scan| scan.is_scanned()) {
                depth += 1;
                if depth <= 2 {
                    columns.extend(&scan.columns);
                }
            }
        }
        (
            columns,
            if state.has_skipped {
                depth.saturating_sub(1)
            } else {
                depth
            },
        )
    }
}
