//! Other caches that are asked for bytes before the store is.
//!
//! A shared cache only supplies bytes. The store has named the version and allowed the read, and an answer is used only
//! if it has that version's ETag and size. So a shared cache may fail, lag or front another store, and only speed is lost.
//!
//! | File | Job |
//! |---|---|
//! | `client` | Sends one request, and judges its answer. |
//! | `receipt` | Books what became of it. |
//! | `breaker` | Leaves a shared cache alone while it does not help. |
//! | `stripes` | Keeps two caches from waiting for each other. |
//!
//! For example, the store is 50 ms away, and a client reads 20 MiB of an object that this proxy has never seen:
//!
//! | At | What happens |
//! |---|---|
//! | 0 ms | The lookup sends a HEAD to the store, and an [`EarlyGet`] for the first stripe to the shared cache. |
//! | 50 ms | The HEAD names the version. The early answer has the same, so a fill reads its body. |
//! | 50 ms | Two more fills ask the shared cache for the other stripes, with `If-Match`. |
//! | 51 ms | The load balancer sends one of those back to this proxy. So that fill asks the store. |
//!
//! Some reads differ from that example:
//!
//! - A key with its own identity asks the shared cache only after the store has allowed the read.
//! - A GET of a missing object needs a second request, since a HEAD does not carry the store's error.
//! - A suffix goes to the store while the object's size is unknown, since its stripe is then unknown too.
//! - A small file of a commit log goes to the store.

mod breaker;
mod client;
mod receipt;
mod stripes;

pub use client::{EarlyGet, SharedCache, SharedCacheReport};
pub use receipt::{Link, Receipt};
pub use stripes::StripeHold;
