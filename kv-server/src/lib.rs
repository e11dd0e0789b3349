//! Assembles the services into a node, for the `ebb` binary and for the simulator alike.

mod data_dir;
mod descriptors;
mod health;
mod restore;
mod security;
mod server;
mod services;
mod settings;
mod upgrade;
mod web;

pub use data_dir::DataDir;
pub use descriptors::Descriptors;
pub use restore::{Restore, Restored};
pub use server::Server;
pub use settings::{LogFormat, LogSettings, Settings, Sources};
