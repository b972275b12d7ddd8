//! Tests through the whole proxy, over a store that notes what it is asked. All of them use [`rig::Rig`].
//!
//! Those about time run on a paused clock, where an hour costs nothing and a limit can be checked to the millisecond.

mod ages;
mod archives;
mod commit_logs;
mod listings;
mod long_listings;
mod neighbours;
mod outages;
mod rig;
mod shared_cache;
mod store;
mod waste;
