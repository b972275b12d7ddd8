//! What clients received, and what they waited for: metrics, the access log, and the account of each prefix.
//!
//! `stats` and `explain` read that account. Each module imports only those below it:
//!
//! - `recorder`: follows a request, and hands its event to the metrics, the access log and the ledger
//! - `timed`: counts a request in and out of the clock while its head or its body waits for the upstream
//! - `ledger`: books an entry to its cause, its directory and its key
//! - `entry`: what is booked of an event
//! - `finding`, `shapes`, `data`, `versions`: whether a name looks like data, and whether an answer has changed
//! - `prefixes`, `clock`, `latency`, `cause`: the totals of each directory, and how waits are measured and told apart
//!
//! For example, a GET of `lake/t/7.csv` misses, and waits 80 ms beside one other request. The row of `lake/t/` gets
//! one miss, 80 ms of summed waiting, 40 ms by the clock, the body's bytes, and the shape `[0-9]*.csv`.

mod cause;
mod clock;
mod data;
mod entry;
mod finding;
mod latency;
mod ledger;
mod prefixes;
mod recorder;
mod shapes;
mod timed;
mod versions;

pub use cause::Cause;
pub use data::{ICEBERG_MANIFESTS, escape};
pub use entry::KeyCounters;
pub use ledger::Ledger;
pub use prefixes::Usage;
pub use recorder::{Recorder, Visit, is_failure};
