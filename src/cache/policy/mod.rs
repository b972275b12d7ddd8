//! What a full cache keeps, and what a cache of another size would.

mod clock;
pub mod estimate;
mod eviction;
mod ghosts;
mod simulation;
mod usage;

pub use clock::Clock;
pub use eviction::{Item, Policy, WINDOW_SHARE};
pub use ghosts::Ghosts;
pub use usage::{Stats, Usage};
