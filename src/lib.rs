//! A local caching reverse proxy that lets many apps share one metered API budget.
//!
//! The library exists for the `rationd` binary and its tests, and is not a stable interface.

pub mod cache;
pub mod cli;
pub mod clock;
pub mod cluster;
pub mod config;
pub mod fallback;
pub mod flow;
pub mod http;
pub mod marketdata;
pub mod observe;
pub mod offload;
mod pool;
pub mod proxy;
pub mod secret;
pub mod server;
pub mod simulator;
pub mod upstream;
pub mod wire;
