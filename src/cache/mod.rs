//! The cache. Blocks are addressed by version, so they are never wrong; only *name → version* goes stale.
//!
//! Each folder imports only those after it: `fetch`, `names`, `tiers`, `disk`, `blocks`, `policy`, `base`.

mod base;
mod blocks;
mod disk;
mod fetch;
mod names;
mod policy;
mod tiers;

pub use base::budget::Lease;
pub use base::local_wait::poll_and_classify;
pub use base::span;
pub use base::time::Moment;
pub use blocks::pending::FillError;
pub use fetch::contents::{Contents, clear, contents};
pub use fetch::fence::Fence;
pub use fetch::find::find;
pub use fetch::found::Found;
pub use fetch::fresh::fresh;
pub use fetch::listing::{ListSource, Lister};
pub use fetch::name_ref::NameRef;
pub use fetch::options::LookupOptions;
pub use fetch::origin::{Origin, Replica, client_max_age, limit_age};
pub use fetch::pinned::PinnedVersion;
pub use fetch::prefetch::PrefetchError;
pub use fetch::reader::Reader;
pub use fetch::relayed::note_relayed;
pub use fetch::requester::{Asker, Requester};
pub use fetch::shared::Cache;
pub use fetch::shared_cache::{Link, SharedCacheReport};
pub use fetch::staging::{CopiedBytes, Staging};
pub use fetch::stale::{stale, stale_not_found};
pub use fetch::window::Extent;
pub use names::access::Terms;
pub use names::commit_logs::is_commit_log;
pub use names::dataset::dataset;
pub use names::lookup::LookupError;
pub use names::openings::{NamedBy, Opening};
pub use names::rules::{Basis, Limits};
pub use tiers::copy::Piece;
pub use tiers::disk_tier::DiskTier;
pub use tiers::staged::OnDisk;
