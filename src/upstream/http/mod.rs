//! HTTP/1.1 to any store. It follows no redirect, sends no write twice, and knows whether a failed write may land.
//!
//! hyper's own pooled client cannot close one socket at once, nor keep a connection out of its pool after a refused
//! upload. Both are needed to know that a write will not land.

mod dial;
mod dns;
mod download;
mod pool;
mod proxy;
mod socket;
mod tls;
mod transport;
mod upload;

pub use proxy::Proxy;
pub use transport::{Options, Timeouts, Transport};
