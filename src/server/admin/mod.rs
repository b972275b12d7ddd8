//! The admin listener: metrics, probes, the status page, and the API behind `warm`, `purge`, `stats` and `explain`.

mod api;
mod counters;
mod explain;
mod groups;
mod guard;
mod history;
mod listen;
mod page;
mod proposals;
mod reply;
mod stats;
mod status;
mod warm;

pub use api::Admin;
pub use explain::Explanation;
pub use listen::listen;
pub use proposals::Proposal;
pub use stats::Stats;
pub use status::{Sources, Status};
pub use warm::Progress;
