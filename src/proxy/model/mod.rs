//! The model test: random clients use the real proxy over a faulty store, and what they saw is checked against a plain
//! history. One seed draws the settings, the workload and the faults.
//!
//! `MODEL_SEEDS=0..100000 cargo test --release --lib model::run::on_a_paused_clock` runs other seeds, on every core,
//! and `MODEL_SEEDS=7` a single one. The same goes for `on_several_threads`, and for `with_a_shared_cache`,
//! which has three nodes. To each of those, the others' writes go around the proxy.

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
