//! Notices a client opening files in the order of a listing, and names the ones that come next.

use std::ops::Range;

use crate::s3::Name;

/// Files are opened this many times further ahead than the run so far is long.
const GROWTH: usize = 8;
const MAX_FILES_AHEAD: usize = 64;
const MAX_BYTES_AHEAD: u64 = 48 << 20;

#[derive(Debug)]
pub struct Listed {
    pub name: Name,
    pub size: u64,
    /// For an opened file at either end of a run of opened files, the position of the other end.
    run_end: Option<u32>,
    is_guessed: bool,
}

/// The files of one kind in a listing, in its order.
#[derive(Debug, Default)]
pub struct Order {
    files: Vec<Listed>,
    opened: usize,
}

impl Order {
    /// Adds a file that sorts after all others; any other is left out.
    pub fn push(&mut self, name: Name, size: u64) {
        if self.files.last().is_none_or(|last| last.name < name) {
            self.files.push(Listed {
                name,
                size,
                run_end: None,
                is_guessed: false,
            });
        }
    }

    pub fn files(&self) -> &[Listed] {
        &self.files
    }

    pub fn opened(&self) -> usize {
        self.opened
    }

    pub fn position(&self, name: &Name) -> Option<usize> {
        self.files.binary_search_by(|file| file.name.cmp(name)).ok()
    }

    /// Notes that a client read the file at `position`. Returns the run of adjacent opened files that it is in, if
    /// that is news and the run is too long for chance. Threads open their files slightly out of order, so a file
    /// can join a run at either end.
    pub fn open(&mut self, position: usize) -> Option<Range<usize>> {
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
        let run = first..last + 1;
        // The more files are open, the longer the runs that a shuffled order makes too.
        let density = (self.opened - run.len()) as f64 / self.files.len() as f64;
        let is_chance = density.powi(run.len() as i32 - 1) * self.opened as f64 > 0.05;
        (run.len() >= if first == 0 { 2 } else { 3 } && !is_chance).then_some(run)
    }

    /// The files after `run` that are due to be opened ahead. `cost` gives the bytes that one of a size would take.
    pub fn ahead_of(&mut self, run: &Range<usize>, cost: impl Fn(u64) -> u64) -> Vec<usize> {
        let (mut due, mut bytes) = (Vec::new(), 0);
        let window = (GROWTH * run.len()).min(MAX_FILES_AHEAD);
        for (position, file) in self.files.iter_mut().enumerate().skip(run.end).take(window) {
            bytes += cost(file.size);
            if bytes > MAX_BYTES_AHEAD {
                break;
            }
            if file.run_end.is_none() && !std::mem::replace(&mut file.is_guessed, true) {
                due.push(position);
            }
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesses(count: usize, opens: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut order = Order::default();
        (0..count).for_each(|number| order.push(Name::new("b", &format!("{number:05}")).unwrap(), 1000));
        let mut open = |position| order.open(position).map(|run| order.ahead_of(&run, |size| size));
        opens.into_iter().filter_map(&mut open).flatten().collect()
    }

    #[test]
    fn polars_samples_the_listing_and_then_reads_it_in_order() {
        let samples = [0, 180, 160, 120, 140, 40, 100, 60, 80, 1, 200, 20];
        let scan = [1, 0, 2, 5, 4, 3].into_iter().chain(6..300);
        let guessed = guesses(300, samples.into_iter().chain(scan));
        assert!((8..300).all(|position| guessed.contains(&position) != samples.contains(&position)));
    }

    #[test]
    fn one_file_or_a_shuffled_few_bring_nothing() {
        assert_eq!(guesses(300, [0]).len(), 0);
        let mut shuffled = Vec::from_iter(0..1000);
        fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
        assert_eq!(guesses(1000, shuffled.into_iter().take(300)).len(), 0);
    }

    #[test]
    fn several_workers_each_get_their_own_next_files() {
        let guessed = guesses(1000, (0..5).flat_map(|turn| [100 + turn, 600 + turn]));
        assert!([105, 120, 605, 620].iter().all(|position| guessed.contains(position)));
    }
}
