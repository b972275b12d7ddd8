//! The part of the cache that talks to the upstream.
//!
//! A read starts with a `NameRef`: a name, and on whose behalf it is read. `fresh` turns that into a version if the
//! catalog's confirmation is young enough, and `find` does otherwise. The result is a `PinnedVersion`, from which a
//! `Reader` streams the bytes. Fills download the bytes that are not cached.
//!
//! | Job | Files |
//! |---|---|
//! | Who asks, and for what | `shared` (the `Cache`), `requester`, `origin`, `name_ref`, `address`, `options` |
//! | Which version a name has | `fresh`, `find`, `sharing`, `register`, `probe`, `found`, `stale`, `relayed` |
//! | Versions from the disk and from listings | `records`, `bulk` |
//! | Listings | `listing`, `page`, `cached_pages`, `pages_ahead`, `long_listing` |
//! | The bytes of a version | `pinned`, `reader`, `window`, `fill`, `download`, `write_batch` |
//! | Bytes from other caches | `shared_cache`, `shared_range` |
//! | The range of every GET | `ranges` |
//! | Writes | `fence`, `staging` |
//! | What the prefetcher may do | `prefetch` |
//! | Sizes, counts and times | `tuning` |

mod address;
mod bulk;
mod cached_pages;
pub mod contents;
mod download;
pub mod fence;
mod fill;
pub mod find;
pub mod found;
pub mod fresh;
pub mod listing;
mod long_listing;
pub mod name_ref;
pub mod options;
pub mod origin;
mod page;
mod pages_ahead;
pub mod pinned;
pub mod prefetch;
mod probe;
mod ranges;
pub mod reader;
mod records;
mod register;
pub mod relayed;
pub mod requester;
pub mod shared;
pub mod shared_cache;
mod shared_range;
mod sharing;
pub mod staging;
pub mod stale;
#[cfg(test)]
mod tests;
mod tuning;
pub mod window;
mod write_batch;
