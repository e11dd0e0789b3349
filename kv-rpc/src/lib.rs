//! The transport: connections and ports over a network that is passed in, with TLS if there is any.

mod link;
mod listener;
mod network;
pub mod protocol;
mod reload;
mod server;
mod tls;

pub use link::{CLUSTER_HEADER, Dialer, Link, endpoint, secure_endpoint};
pub use listener::{Connection, Listener, Protocol};
pub use network::{Network, Socket, Stream, Tcp};
pub use reload::Reloading;
pub use server::serve;
pub use tls::Tls;
