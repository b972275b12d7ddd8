//! Whatever talks to the upstream. A miss goes `find` → `probe` → `fill`, and its body comes from `reader`.

mod bulk;
pub mod fence;
mod fill;
pub mod find;
mod fresh;
pub mod listing;
pub mod name_ref;
pub mod options;
pub mod origin;
pub mod pinned;
pub mod plan;
pub mod prefetch;
mod probe;
pub mod reader;
mod records;
pub mod requester;
pub mod shared;
pub mod staging;
#[cfg(test)]
mod tests;
