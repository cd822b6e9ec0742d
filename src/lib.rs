//! A local caching reverse proxy that lets many apps share one metered API budget.
//!
//! The library exists for the `rationd` binary and its tests, and is not a stable interface.

pub mod api;
pub mod body_memory;
pub mod budget;
pub mod cache;
pub mod cli;
pub mod clock;
pub mod cluster;
pub mod config;
pub mod idle_timeout;
mod interner;
pub mod observe;
pub mod offload;
pub mod problem;
pub mod proxy;
pub mod secret;
pub mod server;
pub mod simulator;
pub mod upstream;
pub mod version;
pub mod wire;
