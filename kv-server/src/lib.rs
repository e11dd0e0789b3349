//! Assembles the services into a node, for the `ebb` binary and for the simulator alike.

mod data_dir;
mod health;
mod security;
mod server;
mod services;
mod settings;
mod upgrade;
mod web;

pub use data_dir::DataDir;
pub use server::Server;
pub use settings::{LogFormat, LogSettings, Settings, Sources};
