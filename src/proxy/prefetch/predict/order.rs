//! Follows a client through the files of a listing, in its order or shuffled, and names those that come next.

use std::ops::Range;

/// Files are opened this many times further ahead than the run so far is long.
const GROWTH: usize = 8;
const MAX_FILES_AHEAD: usize = 64;
const MAX_BYTES_AHEAD: u64 = 64 << 20;
/// Fewer scattered reads are a sample or a few lookups.
const SHUFFLED_AFTER: usize = 16;
/// Of a table that only the proxy listed, a query that reads one file in this many is taken for a scan.
const SCAN_SHARE: usize = 10;
/// Of a shuffled set, each read brings this many others.
const FILES_PER_READ: usize = 3;

#[derive(Debug)]
struct File {
    /// Where its key lies in `keys`.
    key: Range<u32>,
    size: u64,
    /// For an opened file at either end of a run of opened files, the position of the other end.
    run_end: Option<u32>,
    is_predicted: bool,
}

/// The files of one kind in a listing, in its order.
#[derive(Debug, Default)]
pub struct Order {
    keys: String,
    files: Vec<File>,
    bytes: u64,
    opened: usize,
    scattered: usize,
    /// A shuffled set has been predicted up to here, and this many of its files.
    cursor: usize,
    picked: usize,
    /// The client never saw the listing, so it follows no order of it.
    is_unseen: bool,
}

/// How the files are being read.
#[derive(Clone, Copy)]
pub struct Reading {
    /// What opening a file takes of it, at most.
    pub opening: u64,
    /// Opening is so cheap that the listing's first file is reason enough.
    pub is_cheap: bool,
    /// A shuffled set of more bytes would be evicted before it is read.
    pub room: u64,
}

impl Order {
    /// Adds a file that sorts after all others; any other is left out.
    pub fn push(&mut self, key: &str, size: u64) {
        if self.files.last().is_some_and(|last| self.key_of(last) >= key) {
            return;
        }
        let start = self.keys.len() as u32;
        self.keys.push_str(key);
        self.bytes = self.bytes.saturating_add(size);
        self.files.push(File {
            key: start..self.keys.len() as u32,
            size,
            run_end: None,
            is_predicted: false,
        });
    }

    pub fn len(&self) -> usize {
        self.files.len()
    }

    pub fn weight(&self) -> usize {
        self.keys.capacity() + self.files.capacity() * size_of::<File>()
    }

    pub fn size_at(&self, position: usize) -> u64 {
        self.files[position].size
    }

    pub fn position(&self, key: &str) -> Option<usize> {
        self.files.binary_search_by(|file| self.key_of(file).cmp(key)).ok()
    }

    /// Notes that a client read the file at `position`, and gives the keys and sizes of those to open next.
    pub fn read(&mut self, position: usize, reading: Reading) -> Vec<(String, u64)> {
        let due = match self.open(position) {
            Some(run) if self.is_followed(&run, reading) => self.after(&run, reading.opening),
            run => {
                self.scattered += usize::from(run.is_some());
                self.any_others(reading)
            }
        };
        let mut next = Vec::new();
        for position in due {
            self.files[position].is_predicted = true;
            next.push((self.key_of(&self.files[position]).to_owned(), self.files[position].size));
        }
        next
    }

    /// For a listing that the proxy made itself, after a client had opened these.
    pub fn mark_unseen(&mut self, opened: &[String]) {
        self.is_unseen = true;
        for key in opened {
            let run = self.position(key).and_then(|position| self.open(position));
            self.scattered += usize::from(run.is_some());
        }
    }

    fn is_followed(&self, run: &Range<usize>, reading: Reading) -> bool {
        // The more files are open, the longer the runs that a shuffled order makes too.
        let density = (self.opened - run.len()) as f64 / self.files.len() as f64;
        let is_chance = density.powi(run.len() as i32 - 1) * self.opened as f64 > 0.05;
        let needed = match run.start {
            0 if reading.is_cheap => 1,
            0 => 2,
            _ => 3,
        };
        !self.is_unseen && run.len() >= needed && (!is_chance || self.opened == 1)
    }

    /// The run of adjacent opened files that it is in, if it was not open before. Threads open their files slightly
    /// out of order, so a file can join a run at either end.
    fn open(&mut self, position: usize) -> Option<Range<usize>> {
        if self.files.get(position)?.run_end.is_some() {
            return None;
        }
        let other_end = |neighbour: Option<usize>| Some(self.files.get(neighbour?)?.run_end? as usize);
        let first = other_end(position.checked_sub(1)).unwrap_or(position);
        let last = other_end(Some(position + 1)).unwrap_or(position);
        for (end, other) in [(position, position), (first, last), (last, first)] {
            self.files[end].run_end = Some(other as u32);
        }
        self.opened += 1;
        Some(first..last + 1)
    }

    fn after(&self, run: &Range<usize>, opening: u64) -> Vec<usize> {
        let mut due = Vec::new();
        let mut bytes = 0;
        let window = (GROWTH * run.len()).min(MAX_FILES_AHEAD);
        for (position, file) in self.files.iter().enumerate().skip(run.end).take(window) {
            if bytes >= MAX_BYTES_AHEAD {
                break;
            }
            bytes += file.size.min(opening);
            if file.is_untouched() {
                due.push(position);
            }
        }
        due
    }

    fn any_others(&mut self, reading: Reading) -> Vec<usize> {
        let needed = self.bytes.min(reading.opening.saturating_mul(self.files.len() as u64));
        let enough = if self.is_unseen {
            self.files.len() / SCAN_SHARE
        } else {
            SHUFFLED_AFTER
        };
        if self.scattered < enough || needed > reading.room {
            return Vec::new();
        }
        let untouched = (self.cursor..self.files.len()).filter(|position| self.files[*position].is_untouched());
        let count = (FILES_PER_READ * self.scattered - self.picked).min(MAX_FILES_AHEAD);
        let due: Vec<_> = untouched.take(count).collect();
        self.picked += due.len();
        self.cursor = match due.last() {
            _ if due.len() < count => self.files.len(),
            Some(last) => last + 1,
            None => self.cursor,
        };
        due
    }

    fn key_of(&self, file: &File) -> &str {
        &self.keys[file.key.start as usize..file.key.end as usize]
    }
}

impl File {
    fn is_untouched(&self) -> bool {
        self.run_end.is_none() && !self.is_predicted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(count: usize) -> Order {
        let mut order = Order::default();
        for number in 0..count {
            order.push(&format!("{number:05}"), 1000);
        }
        order
    }

    fn reading(room: u64) -> Reading {
        Reading {
            opening: u64::MAX,
            is_cheap: false,
            room,
        }
    }

    fn predictions(count: usize, room: u64, reads: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut order = listing(count);
        let next = reads
            .into_iter()
            .flat_map(|position| order.read(position, reading(room)));
        next.map(|(key, _)| key.parse().unwrap()).collect()
    }

    fn shuffled(count: usize) -> Vec<usize> {
        let mut all = Vec::from_iter(0..count);
        fastrand::Rng::with_seed(1).shuffle(&mut all);
        all
    }

    #[test]
    fn a_scan_after_a_few_samples_brings_the_rest_once() {
        let samples = [0, 180, 160, 120, 140, 40, 100, 60, 80, 1, 200, 20];
        let scan = [1, 0, 2, 5, 4, 3].into_iter().chain(6..300);
        let predicted = predictions(300, 0, samples.into_iter().chain(scan));
        assert!((8..300).all(|position| predicted.contains(&position) != samples.contains(&position)));
    }

    #[test]
    fn one_file_or_a_shuffled_few_bring_nothing() {
        assert_eq!(predictions(300, u64::MAX, [0]), [0; 0]);
        assert_eq!(predictions(1000, u64::MAX, shuffled(1000).into_iter().take(15)), [0; 0]);
    }

    #[test]
    fn a_shuffled_set_brings_the_rest_if_it_fits() {
        let reads = &shuffled(1000)[..330];
        let predicted = predictions(1000, 1_000_000, reads.iter().copied());
        assert!((0..1000).all(|position| predicted.contains(&position) || reads.contains(&position)));
        assert_eq!(predictions(1000, 999_999, reads.iter().copied()), [0; 0]);
    }

    #[test]
    fn a_table_brings_the_rest_once_a_tenth_of_it_is_open() {
        let key = |number: usize| format!("{number:05}");
        let predicted = |opened: Range<usize>| {
            let mut order = listing(100);
            order.mark_unseen(&Vec::from_iter(opened.map(key)));
            [0, 0].map(|position| order.read(position, reading(u64::MAX)).len())
        };
        assert_eq!(predicted(0..9), [0, 0]);
        assert_eq!(predicted(0..10), [30, 0]);
    }

    #[test]
    fn several_workers_each_get_their_own_next_files() {
        let predicted = predictions(1000, 0, (0..5).flat_map(|turn| [100 + turn, 600 + turn]));
        assert!([105, 120, 605, 620].iter().all(|position| predicted.contains(position)));
    }
}
