//! What splitting gains and costs on many shapes of keys, in a simulation that has no I/O and no XML.
//!
//! `cargo test --lib long_listing -- --nocapture` prints the figures.

mod shapes;

use fastrand::Rng;

use self::shapes::SHAPES;
use crate::cache::fetch::long_listing::ranges::{Next, Ranges};
use crate::cache::fetch::tuning::MOST_PAGES_AHEAD;

const PAGE: usize = 1000;
/// In milliseconds. A round trip takes up to a fifth longer.
const ROUND_TRIP: u64 = 100;
const CLIENT_PAUSE: u64 = 5;

struct Simulation<'a> {
    keys: &'a [String],
    page_size: usize,
    ranges: Ranges<()>,
    /// When each answer will come, and the key that its request starts after.
    under_way: Vec<(u64, String)>,
    now: u64,
    requests: usize,
    random: Rng,
}

impl<'a> Simulation<'a> {
    fn new(keys: &'a [String], page_size: usize) -> Self {
        Self {
            keys,
            page_size,
            ranges: Ranges::default(),
            under_way: Vec::new(),
            now: 0,
            requests: 0,
            random: Rng::with_seed(1),
        }
    }

    /// The store's page, and whether it is the last.
    fn page_after(&self, after: &str) -> (&'a [String], bool) {
        let rest = &self.keys[self.keys.partition_point(|key| key.as_str() <= after)..];
        (&rest[..rest.len().min(self.page_size)], rest.len() <= self.page_size)
    }

    fn fetch_more(&mut self) {
        for after in self.ranges.starts(MOST_PAGES_AHEAD) {
            let due = self.now + ROUND_TRIP + self.random.u64(..ROUND_TRIP / 5);
            self.requests += 1;
            self.ranges.begin(after.clone());
            self.under_way.push((due, after));
        }
    }

    /// Takes one page as `pages_ahead.rs` does, and checks it against the store's. False after the last.
    fn take_page(&mut self) -> bool {
        let (expected, is_last) = self.page_after(self.ranges.cursor().unwrap_or_default());
        self.now += CLIENT_PAUSE;
        loop {
            let arrived = Vec::from_iter(self.under_way.extract_if(.., |(due, _)| *due <= self.now));
            for (_, after) in arrived {
                let (keys, is_last) = self.page_after(&after);
                self.ranges.arrive(&after, keys.to_vec(), is_last, ());
            }
            if let Next::Ready(cut) = self.ranges.next() {
                assert!(cut.parts.iter().flat_map(|part| part.keys).eq(expected));
                assert_eq!(cut.is_last, is_last);
                self.ranges.take_next();
                self.fetch_more();
                return !is_last;
            }
            self.fetch_more();
            if matches!(self.ranges.next(), Next::Missing) {
                self.requests += 1;
                self.now += ROUND_TRIP;
                self.ranges.skip(expected);
                return !is_last;
            }
            self.now = self.under_way.iter().map(|(due, _)| *due).min().unwrap();
        }
    }
}

fn keys_of(shape: shapes::Shape, count: usize) -> Vec<String> {
    let mut random = Rng::with_seed(7);
    let mut keys = Vec::from_iter((0..count).map(|number| shape(number, &mut random)));
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// With `--nocapture`, this prints each shape's cost. The 200 pages take 14 to 43 round trips, and 1.2 to 2.3 times the
/// requests. Deeply nested folders are the worst.
#[test]
fn two_hundred_pages_of_any_shape_take_few_round_trips_and_requests() {
    let mut products = [1.0, 1.0];
    for (name, shape) in SHAPES {
        let keys = keys_of(shape, 200 * PAGE);
        let pages = keys.len().div_ceil(PAGE) as f64;
        let mut simulation = Simulation::new(&keys, PAGE);
        while simulation.take_page() {}
        let round_trips = simulation.now as f64 / ROUND_TRIP as f64;
        let requests = simulation.requests as f64 / pages;
        println!("{name:20} {round_trips:3.0} round trips, {requests:.2} times the requests");
        assert!(round_trips <= pages / 4.0 && requests <= 2.5, "{name}");
        products[0] *= round_trips;
        products[1] *= requests;
    }
    let [round_trips, requests] = products.map(|product| product.powf(1.0 / SHAPES.len() as f64));
    println!(
        "{:20} {round_trips:3.0} round trips, {requests:.2} times the requests",
        "geometric mean"
    );
    assert!(round_trips <= 25.0 && requests <= 1.75);
}

#[test]
fn a_listing_that_is_given_up_has_cost_at_most_five_times_its_pages() {
    for (name, shape) in SHAPES {
        let keys = keys_of(shape, 2000);
        for page_size in [2, 7, 50] {
            let mut simulation = Simulation::new(&keys, page_size);
            for taken in 1..30 {
                simulation.take_page();
                assert!(simulation.requests <= 5 * taken, "{name}, {taken} pages of {page_size}");
            }
        }
    }
}
