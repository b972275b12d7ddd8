//! What clients received, and what they waited for: metrics, the access log, and the account of each prefix.

mod cause;
mod ledger;
mod prefixes;
mod recorder;
mod versions;

pub use cause::Cause;
pub use ledger::{KeyCounters, Ledger};
pub use prefixes::Usage;
pub use recorder::{Recorder, Visit, is_failure};
