//! `nearside run`: one command behind a proxy of its own.

mod child;
mod defaults;
mod environment;
mod job;
mod report;
mod watch;

pub use job::run;
pub use watch::watch;
