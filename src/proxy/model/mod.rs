//! The model test: random clients use the real proxy over a faulty store, and what they saw is checked against a plain
//! history. One seed draws the settings, the workload and the faults.
//!
//! `MODEL_SEEDS=0..100000 cargo test --release --lib model::run::on_a_paused_clock` runs other seeds, on every core,
//! and `MODEL_SEEDS=7` a single one. The same goes for `on_several_threads`, and for `with_a_shared_cache`,
//! which has three nodes. To each of those, the others' writes go around the proxy.
//!
//! A seed also draws rules and identities. The store delays its answers, cuts bodies, lands writes late, lags its
//! listings and changes rights, while others write around the proxy. In an eighth of the seeds, clients take listings
//! of many small pages, in both versions of ListObjects, while the keys ahead of them are written. Some seeds have jobs
//! that show a pattern and then stop, which tests the bound on prefetching. `promises` checks every answer.
//!
//! Not everything is replayed exactly, the disk's thread for one. So a failing seed may need a few runs to fail again.

mod balancer;
mod client;
mod content;
mod history;
mod lake;
mod promises;
mod random;
mod run;
mod settings;
mod store;
mod world;
