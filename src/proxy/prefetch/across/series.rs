//! Finds a number in a name that advances by a constant step, and names what comes next.

use std::collections::VecDeque;
use std::ops::Range;

use chrono::{Datelike, Days, NaiveDate};

use crate::proxy::prefetch::recent::State;
use crate::proxy::prefetch::tuning::{COUNTED_GROWTH, STEPS_TO_TRUST};

/// A name with more numbers than this holds a hash or a UUID.
const MAX_NUMBERS: usize = 8;
/// How many names are remembered. In `c/TIME/Y/X`, three steps of `TIME` may lie dozens of names apart.
const RECENT: usize = 256;
/// How many of those are searched for a series. Among more, a shuffled order would show series by chance.
const RECENT_IN_SERIES: usize = 32;
const MAX_PREDICTED: usize = 1024;
/// A set of more parts is likely to be shared out among workers.
const FEW_PARTS: u64 = 16;
/// A series of this length is worth following by itself, although it starts over now and then, as days do.
const LONG_SERIES: u64 = 12;
const YEARS: Range<u64> = 1900..2200;

pub type Numbers = [u64; MAX_NUMBERS];

/// A name, cut into its numbers and the text around them.
#[derive(Debug)]
pub struct Numbered<'a> {
    texts: Vec<&'a str>,
    digits: Vec<&'a str>,
    numbers: Numbers,
}

impl<'a> Numbered<'a> {
    pub fn of(mut name: &'a str) -> Option<Self> {
        let mut parsed = Self {
            texts: Vec::new(),
            digits: Vec::new(),
            numbers: Numbers::default(),
        };
        while let Some(start) = name.find(|each: char| each.is_ascii_digit()) {
            let (text, rest) = name.split_at(start);
            let (digits, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
            *parsed.numbers.get_mut(parsed.digits.len())? = digits.parse().ok()?;
            parsed.texts.push(text);
            parsed.digits.push(digits);
            name = rest;
        }
        parsed.texts.push(name);
        (!parsed.digits.is_empty()).then_some(parsed)
    }

    /// The same for all names that differ only in their numbers.
    pub fn template(&self) -> &[&'a str] {
        &self.texts
    }

    /// The last number of the series in `place`, if the name tells it, as `model-00001-of-00003` does.
    fn total(&self, place: usize) -> Option<u64> {
        let is_told = matches!(*self.texts.get(place + 1)?, "-of-" | "_of_") && place + 1 < self.digits.len();
        is_told.then(|| self.numbers[place + 1])
    }

    /// The numbers that come `step` after these, if the one in `place` counts. The day of a date goes on into the next month.
    fn after(&self, mut numbers: Numbers, place: usize, step: u64) -> Numbers {
        match self
            .date(&numbers, place)
            .and_then(|date| date.checked_add_days(Days::new(step)))
        {
            Some(date) => {
                let parts = [date.year().unsigned_abs(), date.month(), date.day()];
                numbers[place - 2..=place].copy_from_slice(&parts.map(u64::from));
            }
            None => numbers[place] = numbers[place].saturating_add(step),
        }
        numbers
    }

    /// How far the series in `place` has come with these numbers. A date goes on counting in the next month.
    fn position(&self, numbers: &Numbers, place: usize) -> u64 {
        let date = self.date(numbers, place);
        date.map_or(numbers[place], |date| date.num_days_from_ce().unsigned_abs().into())
    }

    /// The date whose day is in `place`, as in `2026-01-07` or `year=2026/month=01/day=07`.
    fn date(&self, numbers: &Numbers, place: usize) -> Option<NaiveDate> {
        let first = place.checked_sub(2)?;
        let lengths = self.digits[first..=place].iter().map(|digits| digits.len());
        if !lengths.eq([4, 2, 2]) || !YEARS.contains(&numbers[first]) {
            return None;
        }
        let (month, day) = (numbers[first + 1].try_into().ok()?, numbers[place].try_into().ok()?);
        NaiveDate::from_ymd_opt(numbers[first] as i32, month, day)
    }

    /// The name with other numbers, padded as these are.
    pub fn with(&self, numbers: Numbers) -> String {
        let mut name = String::new();
        for (place, text) in self.texts.iter().enumerate() {
            name.push_str(text);
            if let Some(digits) = self.digits.get(place) {
                name += &format!("{:01$}", numbers[place], digits.len());
            }
        }
        name
    }
}

#[derive(Clone, Copy, Debug)]
struct Series {
    place: usize,
    step: u64,
    length: u64,
}

/// Follows the reads of names that differ only in their numbers.
#[derive(Debug, Default)]
pub struct Counter {
    recent: VecDeque<Numbers>,
    /// The names that were predicted and have not been read, each with the place of the number that was counted up.
    predicted: VecDeque<(Numbers, usize)>,
    /// The series that the last read was part of.
    current: Option<Series>,
    /// For each place, the lowest position that was predicted and did not exist.
    ceilings: [Option<u64>; MAX_NUMBERS],
    /// The place of the last series that grew long.
    long_series: Option<usize>,
}

impl State for Counter {
    fn heap_bytes(&self) -> usize {
        (self.recent.capacity() + self.predicted.capacity()) * size_of::<(Numbers, usize)>()
    }
}

impl Counter {
    /// Notes a read, and gives what has newly come within `most` steps of it.
    pub fn read(&mut self, name: &Numbered<'_>, most: u64) -> Vec<Numbers> {
        let numbers = name.numbers;
        if self.recent.back() == Some(&numbers) {
            return Vec::new();
        }
        self.predicted.retain(|(each, _)| *each != numbers);
        for (place, ceiling) in self.ceilings.iter_mut().enumerate().take(name.digits.len()) {
            ceiling.take_if(|ceiling| name.position(&numbers, place) >= *ceiling);
        }
        // If several numbers count, the leftmost is followed. In `c/TIME/Y/X`, the others soon reach the array's edge.
        let found = (0..name.digits.len()).find_map(|place| self.series(name, place));
        self.current = found.or_else(|| self.carried_over(&numbers));
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(numbers);

        let Some(Series { place, step, length }) = self.current else {
            return Vec::new();
        };
        if length >= LONG_SERIES {
            self.long_series = Some(place);
        }
        let mut due = Vec::new();
        let mut next = numbers;
        for _ in 0..(COUNTED_GROWTH * length).min(most) {
            next = name.after(next, place, step);
            let is_past_the_total = name.total(place).is_some_and(|total| next[place] > total);
            if is_past_the_total || self.ceilings[place].is_some_and(|ceiling| name.position(&next, place) >= ceiling) {
                break;
            }
            if !self.predicted.iter().any(|(each, _)| *each == next) {
                if self.predicted.len() == MAX_PREDICTED {
                    self.predicted.pop_front();
                }
                self.predicted.push_back((next, place));
                due.push(next);
            }
        }
        due
    }

    /// A predicted name does not exist.
    pub fn missing(&mut self, name: &Numbered<'_>) {
        if let Some(&(numbers, place)) = self.predicted.iter().find(|(each, _)| *each == name.numbers) {
            let ceiling = &mut self.ceilings[place];
            *ceiling = Some(ceiling.unwrap_or(u64::MAX).min(name.position(&numbers, place)));
        }
    }

    /// Threads read slightly out of order, so it is the set of recent numbers that counts.
    fn series(&self, name: &Numbered<'_>, place: usize) -> Option<Series> {
        let numbers = &name.numbers;
        let is_sibling =
            |other: &&Numbers| other[..place] == numbers[..place] && other[place + 1..] == numbers[place + 1..];
        let siblings = self.recent.iter().rev().filter(is_sibling).take(RECENT_IN_SERIES);
        let earlier: Vec<u64> = siblings.map(|other| other[place]).collect();
        let own = numbers[place];
        let Some(previous) = earlier.iter().filter(|other| **other < own).max() else {
            // The first of a few parts of one thing, such as a model's weights, is hardly ever read without the others.
            let is_first_part = own <= 1 && name.total(place).is_some_and(|total| total <= FEW_PARTS);
            return is_first_part.then_some(Series {
                place,
                step: 1,
                length: 1,
            });
        };
        let step = own - previous;
        let before = std::iter::successors(own.checked_sub(step), |number| number.checked_sub(step));
        let length = 1 + before.take_while(|number| earlier.contains(number)).count() as u64;
        // Any two numbers have some step, so only a step of one is believed sooner. A leading zero promises a long series,
        // so its first two names are enough. But two months are no reason to stop following days.
        let is_a_beginning = name.digits[place].starts_with('0') && own <= 2;
        let has_a_rival = self.long_series.is_some_and(|long| long != place);
        let needed = match step {
            1 if is_a_beginning && !has_a_rival => STEPS_TO_TRUST - 1,
            1 => STEPS_TO_TRUST,
            _ => STEPS_TO_TRUST + 1,
        } as u64;
        (length >= needed).then_some(Series { place, step, length })
    }

    /// The last series goes on, if its number has started over under the next outer one, as days do in a new month.
    fn carried_over(&self, numbers: &Numbers) -> Option<Series> {
        let (series, last) = self.current.zip(self.recent.back())?;
        let place = series.place;
        let has_wrapped = numbers[place] < last[place] && numbers[..place] > last[..place];
        let goes_on = numbers[..place] == last[..place] && numbers[place].checked_sub(last[place]) == Some(series.step);
        (has_wrapped || goes_on).then_some(Series {
            length: STEPS_TO_TRUST as u64,
            ..series
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the names had been predicted, and how many predictions named nothing.
    fn play(names: impl IntoIterator<Item = String>) -> (usize, usize) {
        let names = Vec::from_iter(names);
        let mut counter = Counter::default();
        let mut predicted = Vec::new();
        let mut hits = 0;
        for name in &names {
            hits += usize::from(predicted.contains(name));
            let name = Numbered::of(name).unwrap();
            for next in counter.read(&name, 32) {
                predicted.push(name.with(next));
                if !names.contains(&name.with(next)) {
                    counter.missing(&Numbered::of(&name.with(next)).unwrap());
                }
            }
        }
        (hits, predicted.iter().filter(|name| !names.contains(name)).count())
    }

    #[test]
    fn any_one_number_may_count_padded_or_not() {
        assert_eq!(play((95..125).map(|n| format!("v2/shard-{n:06}-of-200"))).0, 27);
        assert_eq!(play((5..35).map(|n| format!("c/{n}/1/0"))).0, 27);
        assert_eq!(play((0..30).map(|n| format!("{}.bin", 7 * n))).0, 26);
    }

    #[test]
    fn the_first_of_a_few_parts_brings_the_others_and_no_more() {
        assert_eq!(play((1..=6).map(|n| format!("model-{n:05}-of-00006"))), (5, 0));
        assert_eq!(play(["train-00001-of-01024".to_owned()]), (0, 0));
    }

    #[test]
    fn several_series_and_threads_are_followed_at_once() {
        let chunks = (0..20).flat_map(|step| (0..16).map(move |chunk| format!("c/{step}/{}/{}", chunk / 4, chunk % 4)));
        let (hits, misses) = play(chunks);
        assert!(hits >= 17 * 16 && misses <= 40, "{hits} {misses}");
        assert!(play((0..60).map(|n| format!("{}", n ^ 1))).0 >= 54);
    }

    #[test]
    fn days_follow_the_calendar_and_other_numbers_start_over_at_the_cost_of_one_miss() {
        let days = NaiveDate::from_ymd_opt(2027, 12, 10).unwrap().iter_days().take(80);
        assert_eq!(play(days.map(|day| day.format("d=%Y-%m-%d/a").to_string())).0, 77);
        assert_eq!(
            play((0..56).map(|n| format!("{:02}/{:02}", n / 28 + 1, n % 28 + 1))).0,
            53
        );
    }

    #[test]
    fn a_second_pass_over_days_guesses_no_further_beyond_their_end() {
        let first = NaiveDate::from_ymd_opt(2027, 1, 1).unwrap();
        let days = || first.iter_days().take(40).map(|day| day.to_string());
        let (_, wrong) = play(days());
        assert!(wrong <= 5, "{wrong}");
        assert_eq!(play(days().chain(days())).1, wrong);
    }

    #[test]
    fn shuffled_and_falling_numbers_bring_next_to_nothing() {
        let mut numbers = Vec::from_iter(0..2000);
        assert_eq!(play(numbers.iter().rev().map(ToString::to_string)), (0, 0));
        fastrand::Rng::with_seed(1).shuffle(&mut numbers);
        assert!(play(numbers.iter().map(ToString::to_string)).0 <= 40);
    }

    #[test]
    fn hashes_and_endless_numbers_are_no_counters() {
        assert!(Numbered::of("1a2b3c4d5e6f7a8b9").is_none() && Numbered::of(&"9".repeat(30)).is_none());
    }
}
