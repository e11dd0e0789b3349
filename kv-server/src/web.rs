//! The HTTP port.

use anyhow::Result;
use axum::extract::{RawQuery, State};
use http::StatusCode;
use kv_gateway::Gateway;
use kv_rpc::{Connection, Listener};

use crate::health::Health;

pub async fn serve(
    port: Listener,
    health: &Health,
    gateway: Option<Gateway>,
) -> std::io::Result<()> {
    let routes = health.router().route("/", axum::routing::get(status_page).with_state(gateway));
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

async fn status_page(
    State(gateway): State<Option<Gateway>>,
    RawQuery(query): RawQuery,
    headers: http::HeaderMap,
) -> Result<http::Response<String>, (StatusCode, String)> {
    let gateway = gateway.ok_or((
        StatusCode::NOT_FOUND,
        "The status page is at the members that have the gateway role.\n".to_owned(),
    ))?;
    let page = gateway.status_page(&headers, &query.unwrap_or_default()).await;
    page.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
