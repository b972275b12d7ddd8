//! What each operation means: which upstream it goes to, and what the cache does about it.

mod buckets;
mod dispatch;
mod event;
mod inspect;
mod list;
#[cfg(test)]
mod model;
mod other_runs;
mod outcome;
mod prefetch;
mod read;
#[cfg(test)]
mod recorded;
mod route;
mod shared;
#[cfg(test)]
mod tests;
mod uploads;
mod warm;
mod write;

pub use event::{Answer, Asked, Event};
pub use inspect::Standing;
pub use other_runs::OtherRuns;
pub use outcome::Outcome;
pub use prefetch::{Ending, check_trace_file};
pub use shared::Proxy;
