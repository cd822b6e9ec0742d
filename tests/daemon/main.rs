//! Tests of the real binary over real sockets, with the simulator as its upstream.

#![cfg(test)]

mod access;
mod assembly;
mod breaker;
mod budgets;
mod caching;
mod cluster;
mod cluster_rig;
mod cluster_web;
mod configuration;
mod consumers;
mod corrections;
mod equivalence;
mod fallback;
mod forwarding;
mod fuzz_seeds;
mod limits;
mod memory;
mod migration;
mod mock_providers;
mod operation;
mod prices;
mod providers;
mod races;
mod recovery;
mod retries;
mod rig;
mod router;
mod simulator;
mod soak;
mod store;
mod web_budgets;
mod web_caching;
mod web_credentials;
mod web_examples;
mod web_retries;
mod web_rig;
mod web_streams;
