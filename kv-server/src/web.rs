//! The HTTP port.

use anyhow::Result;
use axum::extract::State;
use http::StatusCode;
use kv_gateway::{Console, Gateway};
use kv_rpc::{Connection, Listener};

use crate::health::Health;

pub async fn serve(
    port: Listener,
    health: &Health,
    gateway: Option<Gateway>,
) -> std::io::Result<()> {
    let console = axum::routing::get(console).with_state(gateway.map(Console::start));
    let routes = health.router().fallback_service(console);
    axum::serve(WebListener(port), routes).await
}

struct WebListener(Listener);

impl axum::serve::Listener for WebListener {
    type Io = Connection;
    type Addr = std::net::SocketAddr;

    async fn accept(&mut self) -> (Connection, Self::Addr) {
        self.0.accept().await
    }

    fn local_addr(&self) -> std::io::Result<Self::Addr> {
        self.0.address()
    }
}

async fn console(
    State(console): State<Option<Console>>,
    uri: http::Uri,
    headers: http::HeaderMap,
) -> Result<http::Response<String>, (StatusCode, String)> {
    let elsewhere = "The console is at the members that have the gateway role.\n";
    let console = console.ok_or((StatusCode::NOT_FOUND, elsewhere.to_owned()))?;
    let page = console.answer(&uri, &headers).await;
    page.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
