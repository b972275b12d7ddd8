//! Fetches what a client is about to ask for.
//!
//! The predictors (`sequence`, `order`, `columns`, `backoff`) are pure state machines. This file shows them what
//! clients do and hands their guesses to `fetch`. A guess goes through the same look-ups and flights as a read, on the
//! reader's terms, so it can make no answer older and no object more readable.

mod backoff;
mod columns;
mod fetch;
mod footer;
mod history;
mod order;
mod sequence;
mod thrift;

use std::sync::Arc;

use parking_lot::Mutex;

use self::columns::{Columns, Progress};
use self::fetch::Fetcher;
use self::footer::{Format, Layout, TRAILER};
use self::history::{File, Footer, History};
use self::sequence::Sequence;
use crate::cache::span::{self, BLOCK, GRAIN, RUN, Span};
use crate::cache::{Moment, NameRef, PinnedVersion};
use crate::proxy::outcome::Outcome;
use crate::s3::{ByteRange, Listing, Name};

/// Holds most footers, and is what most engines ask for first.
const TAIL: u64 = 64 << 10;
/// The most data that opening a file brings with its footer: what a connection carries in a round trip.
const LARGEST_DENSE_TAIL: u64 = 4 << 20;
/// Columns are guessed in this many files ahead at most.
const MAX_FILES_AHEAD: usize = 6;
const MAX_EARLY_READS: usize = 64;

#[derive(Default)]
pub struct Prefetcher {
    history: Mutex<History>,
    fetcher: Fetcher,
}

impl Prefetcher {
    /// A listing alone fetches nothing.
    pub fn listed(&self, scope: &str, listing: &Listing, continues: bool, sent: Moment) {
        self.history.lock().listed(scope, listing, continues, sent);
    }

    /// A request is about to look its object up; `range` is `None` for a HEAD. Starts what should travel beside it,
    /// and returns the range for the look-up to bring.
    pub fn opening(self: &Arc<Self>, handle: &NameRef, range: Option<ByteRange>) -> Option<ByteRange> {
        let format = Format::of(handle.name().key());
        if format != Format::Other && handle.last_known().is_none() {
            self.guess_tail(handle, format, range);
        }
        match range? {
            ByteRange::Suffix(length) if format.has_footer() => Some(ByteRange::Suffix(length.max(TAIL))),
            range => Some(range),
        }
    }

    /// A client is being served `span`.
    pub fn read(self: &Arc<Self>, object: &PinnedVersion, span: &Span, outcome: Outcome) {
        if matches!(outcome, Outcome::Miss | Outcome::Partial) && span::length(span) < object.size() {
            object.handle.follow();
        }
        if outcome == Outcome::Hit && !object.handle.is_followed() {
            return;
        }
        let mut history = self.history.lock();
        let place = history.place(object.name());
        if history
            .known(object.name())
            .is_some_and(|file| std::mem::take(&mut file.has_tail_bet))
        {
            history.of(object.name()).1.tails.win();
        }
        if span::length(span) < object.size() {
            self.follow_file(&mut history, object, span);
        }
        if let Some(place) = place {
            self.open_next_files(&mut history, object, span, place);
            self.guess_next_columns(&mut history, &object.handle, place);
        }
    }

    /// A HEAD was answered. The footer is due even if the version was known and its bytes are gone.
    pub fn headed(self: &Arc<Self>, object: &PinnedVersion, outcome: Outcome) {
        if outcome == Outcome::Hit && !object.handle.is_followed() {
            return;
        }
        if Format::of(object.name().key()).has_footer() {
            let mut history = self.history.lock();
            let (file, table) = history.of(object.name());
            let is_missing = !object.expects(&(object.size().saturating_sub(TRAILER)..object.size()));
            if is_missing && !file.has_tail_bet && table.tails.bet() {
                (file.has_tail_bet, file.version) = (true, None);
                self.open_ahead(object.handle.clone(), ByteRange::Suffix(TAIL));
            }
        }
    }

    /// Brings as much of a file's end as its neighbours needed, at the same time as the request that opens it.
    fn guess_tail(self: &Arc<Self>, handle: &NameRef, format: Format, range: Option<ByteRange>) {
        let mut history = self.history.lock();
        let (file, table) = history.of(handle.name());
        let tail = if format == Format::Manifest {
            BLOCK
        } else {
            TAIL.max(table.footer).max(table.dense_tail)
        };
        let guess = match range {
            None => ByteRange::Suffix(tail),
            // An engine that knows the size asks for a round number of bytes before the end.
            Some(ByteRange::Between(first, last)) if format.has_footer() && (last + 1 - first).is_power_of_two() => {
                let before = (last + 1).saturating_sub(tail)..first / GRAIN * GRAIN;
                if before.is_empty() || table.footer == 0 {
                    return;
                }
                ByteRange::of(&before)
            }
            _ => return,
        };
        if !file.has_tail_bet && table.tails.bet() {
            file.has_tail_bet = true;
            self.open_ahead(handle.clone(), guess);
        }
    }

    fn follow_file(self: &Arc<Self>, history: &mut History, object: &PinnedVersion, span: &Span) {
        let (format, size) = (Format::of(object.name().key()), object.size());
        let is_tail = format.has_footer() && span.end + 8 >= size;
        if is_tail || format.has_footer() && object.expects(&(size.saturating_sub(TRAILER)..size)) {
            self.ask_for_footer(history, object);
        }
        let (file, table) = history.of(object.name());
        if is_tail {
            if file.data_read.take().is_some() {
                file.progress().map(Progress::restart);
                file.expected.clear();
            }
            return;
        }

        let (lowest, bytes) = file.data_read.get_or_insert((span.start, 0));
        (*lowest, *bytes) = (span.start.min(*lowest), *bytes + span::length(span));
        let reach = size - *lowest;
        let is_dense = *bytes + table.footer >= reach / 4 * 3 && reach <= LARGEST_DENSE_TAIL;
        table.dense_tail = if is_dense { reach + reach / 32 } else { 0 };

        let mut guesses = Vec::new();
        match &mut file.footer {
            Footer::Parsed(progress) => guesses.extend(
                progress
                    .read(span)
                    .map(|group| progress.ahead_of(group))
                    .into_iter()
                    .flatten(),
            ),
            Footer::Asked(early) if early.len() < MAX_EARLY_READS => early.push(span.clone()),
            _ => {}
        }
        // Adjacent columns are no stream; a reader that goes through a whole row group is.
        let least = file
            .progress()
            .map_or(if format.has_footer() { RUN / 4 } else { 0 }, |progress| {
                progress.bytes_in_a_group()
            });
        let is_streaming = match file.streams.read(span, least) {
            Sequence::No => false,
            Sequence::Found => std::mem::replace(&mut file.has_stream_bet, true) || table.streams.bet(),
            Sequence::Followed => {
                std::mem::take(&mut file.has_stream_bet).then(|| table.streams.win());
                true
            }
        };
        if is_streaming {
            guesses.extend(file.streams.guess(size));
        }
        if is_streaming || !guesses.is_empty() {
            object.handle.follow();
        }
        self.fetcher.start(object, guesses);
    }

    /// Opens the files that follow in the listing the way that the client opened this one.
    fn open_next_files(
        self: &Arc<Self>,
        history: &mut History,
        object: &PinnedVersion,
        span: &Span,
        (scan, position): (usize, usize),
    ) {
        let Some(run) = history.scans.get_mut(scan).and_then(|scan| scan.order.open(position)) else {
            return;
        };
        let table = history.of(object.name()).1;
        let range = match span {
            _ if span::length(span) == object.size() => ByteRange::From(0),
            _ if Format::of(object.name().key()).has_footer() => {
                let asked = if span.end == object.size() {
                    span::length(span)
                } else {
                    0
                };
                ByteRange::Suffix(TAIL.max(asked).max(table.footer))
            }
            _ if span.end == object.size() => ByteRange::Suffix(span::length(span)),
            _ => ByteRange::of(span),
        };
        let Some(scan) = history.scans.get_mut(scan) else {
            return;
        };
        let cost = |size| range.resolve(size).map_or(0, |span| span::length(&span).min(RUN));
        for next in scan.order.ahead_of(&run, cost) {
            let Some(listed) = scan.order.files().get(next) else {
                continue;
            };
            let Some(handle) = object.handle.sibling(&listed.name) else {
                continue;
            };
            handle.name_to_client(scan.listed);
            self.open_ahead(handle, range);
        }
    }

    /// Once a scan has gone through files without skipping any, expects the same columns of the next.
    fn guess_next_columns(self: &Arc<Self>, history: &mut History, handle: &NameRef, (scan, position): (usize, usize)) {
        let Some(files) = history.scans.get(scan).map(|scan| scan.order.files()) else {
            return;
        };
        if Format::of(handle.name().key()) != Format::Parquet || position == 0 {
            return;
        }
        let first = position.saturating_sub(MAX_FILES_AHEAD / 2);
        let near: Vec<Name> = files
            .iter()
            .skip(first)
            .take(position - first + 1 + MAX_FILES_AHEAD)
            .map(|file| file.name.clone())
            .collect();
        let (before, from_here) = near.split_at(position - first);
        let mut scanned = |name: &Name| {
            Some(
                history
                    .known(name)?
                    .progress()
                    .filter(|file| file.is_scanned())?
                    .columns
                    .clone(),
            )
        };
        let own = from_here.first().and_then(&mut scanned);
        let earlier: Vec<Columns> = before.iter().rev().map_while(scanned).collect();
        let depth = earlier.len() + usize::from(own.is_some());
        if depth < 2 && earlier.len() != position {
            return;
        }
        let columns: Columns = own.into_iter().chain(earlier).take(2).flatten().collect();
        for name in from_here.iter().take(1 + (2 * depth).min(MAX_FILES_AHEAD)) {
            let (file, _) = history.of(name);
            file.expected.extend(&columns);
            if let Some(sibling) = handle.sibling(name) {
                self.guess_expected(file, &sibling);
            }
        }
    }

    fn guess_expected(&self, file: &mut File, handle: &NameRef) {
        let object = handle
            .last_known()
            .filter(|object| file.version.as_ref() == Some(&object.head().version));
        if let (Some(object), Footer::Parsed(progress)) = (object, &mut file.footer) {
            handle.follow();
            self.fetcher.start(&object, progress.all_of(&file.expected));
        }
    }

    fn open_ahead(self: &Arc<Self>, handle: NameRef, range: ByteRange) {
        handle.follow();
        let this = self.clone();
        self.fetcher.spawn(async move {
            let object = this.fetcher.open(&handle, range).await?;
            if matches!(range, ByteRange::Suffix(_)) {
                this.ask_for_footer(&mut this.history.lock(), &object);
            }
            Some(())
        });
    }

    fn ask_for_footer(self: &Arc<Self>, history: &mut History, object: &PinnedVersion) {
        let format = Format::of(object.name().key());
        if !format.has_footer() || object.size() <= TAIL {
            return;
        }
        let (file, _) = history.of(object.name());
        if file.version.as_ref() != Some(&object.head().version) {
            file.version = Some(object.head().version.clone());
            history.set_footer(object.name(), Footer::Asked(Vec::new()));
            let (this, object) = (self.clone(), object.clone());
            self.fetcher
                .spawn(async move { this.learn_footer(&object, format).await });
        }
    }

    /// Fetches the whole footer, and plays the reads that came before it was understood.
    async fn learn_footer(&self, object: &PinnedVersion, format: Format) -> Option<()> {
        let size = object.size();
        let span = format.locate(&self.fetcher.read(object, &(size - TRAILER..size)).await?, size)?;
        self.history.lock().of(object.name()).1.footer = span::length(&span);
        let _room = object.handle.lease_prefetch(span::length(&span))?;
        let footer = self
            .fetcher
            .read(object, &span)
            .await
            .filter(|_| format == Format::Parquet)?;
        let layout = match footer.len() as u64 > BLOCK {
            true => tokio::task::spawn_blocking(move || Layout::parse(&footer, span.start))
                .await
                .ok()??,
            false => Layout::parse(&footer, span.start)?,
        };

        let mut history = self.history.lock();
        history
            .known(object.name())
            .filter(|file| file.version.as_ref() == Some(&object.head().version))?;
        let early = history.set_footer(object.name(), Footer::Parsed(Progress::new(layout)));
        let (file, _) = history.of(object.name());
        if let (Footer::Asked(early), Some(progress)) = (early, file.progress()) {
            let group = early.iter().filter_map(|span| progress.read(span)).last();
            self.fetcher
                .start(object, group.map(|group| progress.ahead_of(group)).unwrap_or_default());
        }
        self.guess_expected(file, &object.handle);
        Some(())
    }
}
