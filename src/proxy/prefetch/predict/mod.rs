//! The predictors: pure state machines from reads to hints. None has a budget or a queue of its own.

pub mod backoff;
pub mod columns;
pub mod counter;
pub mod coverage;
pub mod order;
pub mod sequence;
pub mod unlisted;
