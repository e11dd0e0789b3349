//! The transport: connections and ports over a network that is passed in, with TLS if there is any.

mod authority;
mod channel;
mod link;
mod listener;
mod network;
mod outsider;
mod peers;
pub mod protocol;
mod reload;
mod secrets;
mod server;
mod tls;

pub use authority::provider;
pub use channel::{Answer, Channel};
pub use link::{CLUSTER_HEADER, Dialer, Link, endpoint, secure_endpoint};
pub use listener::{Connection, Listener, Protocol, Socket, Stream};
pub use network::{Network, Tcp};
pub use outsider::Outsider;
pub use reload::Reloading;
pub use secrets::from_secret_toml;
pub use tls::Tls;
