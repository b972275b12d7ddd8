//! Prints the benchmarks' tables for the recorded jobs.
//!
//! The store is 50 ms away, as in the benchmarks. But the proxy's CPU time counts as nothing here, so the gains are
//! higher than theirs.

use regex_lite::Regex;

use super::measure::{Mode, measure};
use super::recording::SUITES;

/// Each table's name, its suite and its mode.
const TABLES: [(&str, &str, Mode); 7] = [
    ("queries", "queries", Mode::Defaults),
    ("analyst", "analyst", Mode::Defaults),
    ("jobs", "jobs", Mode::Defaults),
    ("relaxed", "jobs", Mode::Relaxed),
    ("replay", "jobs", Mode::Traced),
    ("held_out", "held_out", Mode::Defaults),
    ("held_out_relaxed", "held_out", Mode::Relaxed),
];
const COSTS: [&str; 4] = ["direct trips", "cold trips", "requests", "MB"];
const RATIOS: [&str; 4] = ["cold ×", "warm ×", "bytes ×", "requests ×"];

/// Cold and warm are times faster than direct. Bytes and requests are the cold execution's, over the direct one's.
#[test]
#[ignore = "asserts nothing: it prints the figures"]
fn tables() {
    let only = Regex::new(&std::env::var("ONLY").unwrap_or_default()).unwrap();
    for (table, suite, mode) in TABLES {
        let suite = SUITES.iter().find(|each| each.name == suite).unwrap();
        let names = suite.jobs.iter().map(|job| job.name.as_str());
        let names = Vec::from_iter(names.filter(|name| only.is_match(&format!("{table}/{name}"))));
        if !names.is_empty() {
            print_table(table, mode, &names);
        }
    }
}

fn print_table(table: &str, mode: Mode, jobs: &[&str]) {
    println!();
    print_row(table, COSTS.map(str::to_owned), RATIOS.map(str::to_owned));
    let mut products = [1.0; RATIOS.len()];
    for job in jobs {
        let [direct] = measure(Mode::Direct, [job]);
        let [cold, warm] = measure(mode, [job, job]);
        let costs = [direct.round_trips, cold.round_trips, cold.requests, cold.megabytes];
        let ratios = [
            direct.round_trips / cold.round_trips,
            direct.round_trips / warm.round_trips,
            cold.megabytes / direct.megabytes,
            cold.requests / direct.requests,
        ];
        for (product, ratio) in products.iter_mut().zip(ratios) {
            *product *= ratio;
        }
        let costs = costs.map(|cost| format!("{cost:.1}"));
        print_row(&format!("{table}/{job}"), costs, ratios.map(two_decimals));
    }
    let means = products.map(|product| two_decimals(product.powf(1.0 / jobs.len() as f64)));
    print_row(&format!("{table}/geometric_mean"), COSTS.map(|_| "-".into()), means);
}

fn two_decimals(ratio: f64) -> String {
    format!("{ratio:.2}")
}

fn print_row(name: &str, costs: [String; COSTS.len()], ratios: [String; RATIOS.len()]) {
    let cells = String::from_iter(costs.iter().chain(&ratios).map(|cell| format!(" {cell:>12}")));
    println!("{name:32}{cells}");
}
