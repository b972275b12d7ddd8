//! Who is calling, and whether they may.

mod access;
mod gate;
mod host;
#[cfg(target_os = "linux")]
mod sock_diag;
mod socket_table;
mod user;

pub use access::Paths;
pub use gate::{Admitted, Gate};
pub use host::Host;
pub use user::{User, Users};
