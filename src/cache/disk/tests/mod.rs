//! The disk tier, on real files and with its real threads.

mod drives;
mod eviction;
mod faults;
mod records;
mod rig;
mod storage;
