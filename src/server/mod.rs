//! The listeners: sockets in, verified and authorised requests out.

mod access;
mod activity;
pub mod admin;
mod connection;
mod endpoint;
mod gate;
mod listener;
pub mod local;
mod receive;
mod record;
mod socket;
#[cfg(test)]
mod tests;
mod tls;
mod watchdog;

pub use listener::{Reloader, Server};
pub use tls::load as load_tls;
