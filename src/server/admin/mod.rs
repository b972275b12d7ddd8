//! The admin listener: metrics, probes, the status page, and the API behind `warm`, `purge`, `stats` and `explain`.

mod api;
mod counters;
mod explain;
mod groups;
mod guard;
mod history;
mod listen;
mod name;
mod page;
mod proposals;
mod reply;
mod savings;
mod stats;
mod status;
mod trouble;
mod warm;

pub use api::Admin;
pub use explain::{Explanation, SnapshotAdvice};
pub use listen::listen;
pub use name::NameExplanation;
pub use proposals::{Proposal, RunContext};
pub use savings::Saved;
pub use stats::Stats;
pub use status::{Sources, Status};
pub use warm::Progress;
