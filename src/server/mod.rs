//! The listeners: sockets in, verified and authorised requests out.
//!
//! Each module imports only those below it:
//!
//! - `instance`: a whole running proxy
//! - `admin`: metrics, the status page and the API
//! - `runs`: one disk tier for all of a user's runs
//! - `listener`, `watchdog`, `connection`, `endpoint`, `receive`: from a socket to one request
//! - `auth`: who is calling, and whether they may
//! - `usage`: what clients received, and what they waited for
//! - `transport`, `huge_pages`: sockets, TLS and the process's memory

pub mod admin;
mod auth;
mod connection;
mod endpoint;
#[cfg(target_os = "linux")]
pub mod huge_pages;
mod instance;
mod listener;
mod receive;
mod runs;
#[cfg(test)]
mod tests;
mod transport;
mod usage;
mod watchdog;

pub use auth::{OwnKeys, Refusals};
pub use instance::Instance;
pub use runs::{Visitor, with_stored_sizes};
pub use transport::tls::load as load_tls;
