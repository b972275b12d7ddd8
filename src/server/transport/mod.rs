//! Sockets and TLS, below HTTP.

pub mod activity;
pub mod bind;
mod header_case;
pub mod socket;
pub mod tls;
