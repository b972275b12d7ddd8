//! GET and HEAD. `steps.rs` has the life of one, hit or miss.

mod bypass;
mod failure;
mod request;
mod respond;
mod select;
mod serve;
mod steps;
mod stripe;
