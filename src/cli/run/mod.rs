//! `nearside run`: one command behind a proxy of its own.
//!
//! A run may change the job's speed and nothing else. `store` finds the store that the command would have reached, and
//! `identity` the credentials that it would have had. The proxy gets both, with the settings of `defaults`.
//! `environment` then leads the clients to the proxy, and `key_server` gives them those same credentials. The proxy
//! refuses any other key: see `server/auth/own_keys.rs`. `child` runs the command, and `job` holds the steps in order.

mod advice;
mod cache_tag;
mod child;
mod defaults;
mod disk_size;
mod environment;
mod identity;
mod job;
mod key_server;
mod report;
mod role_keys;
mod store;

pub use child::{launch, watch};
pub use job::run;
pub use role_keys::print as print_role_keys;
