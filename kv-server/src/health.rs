//! Whether the node can answer, for gRPC health and for the HTTP probes; and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use kv_cluster::{Node, Worker};
use kv_core::replication::debt::{Debts, check_heard};
use kv_core::{Name, Result};
use kv_replicas::HasReplicas;
use tokio::time::Instant;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

/// A node that has just started waits this long for the stores that started with it.
const COMPANY_WAIT: Duration = Duration::from_secs(3);

/// Writes in flight are owed for a moment. It is well within a probe's timeout.
const DEBTS_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Health {
    node: Arc<Node>,
    reporter: HealthReporter,
    is_ready: Arc<AtomicBool>,
    has_caught_up: Arc<AtomicBool>,
    able_since: Option<Instant>,
}

impl Health {
    pub async fn new(node: &Arc<Node>, reporter: HealthReporter) -> Self {
        let (is_ready, has_caught_up) = Default::default();
        let health =
            Self { node: node.clone(), reporter, is_ready, has_caught_up, able_since: None };
        health.publish(false).await;
        health
    }

    pub async fn publish(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Ordering::Relaxed);
        let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in std::iter::once("").chain(kv_gateway::SERVICES.iter().copied()) {
            self.reporter.set_service_status(service, status).await;
        }
    }

    /// A name can lead to the process before this one for a while, and to stop another member
    /// meanwhile could cost a quorum. That may be the one that has called, so one is not enough.
    fn has_been_reached(&self) -> bool {
        let (node, view) = (&self.node, self.node.view());
        let others =
            view.topology.members.iter().filter(|(name, m)| **name != node.name && m.has_state());
        let up: Vec<_> = others.map(|(name, _)| node.contact(name)).filter(|c| c.up).collect();
        up.is_empty() || 2 * up.iter().filter(|contact| contact.has_called).count() > up.len()
    }

    fn judge(&mut self) -> bool {
        let node = &self.node;
        if !node.report().is_ready() || node.draining.is_cancelled() {
            return false;
        }
        if self.able_since.is_none() && !self.has_been_reached() {
            return false;
        }
        let has_company = || node.view().ring().nodes().iter().all(|name| node.is_storing(name));
        self.able_since.get_or_insert_with(Instant::now).elapsed() >= COMPANY_WAIT
            || self.is_ready.load(Ordering::Relaxed)
            || has_company()
    }

    pub fn router(&self) -> Router {
        let router = Router::new().route("/livez", get("ok\n")).route("/readyz", get(readyz));
        let router = router.route("/readyz/current", get(current));
        router.route("/metrics", get(metrics)).with_state(self.clone())
    }
}

impl Worker for Health {
    const NAME: &'static str = "health";

    async fn step(&mut self) -> Result<Duration> {
        let is_ready = self.judge();
        if is_ready != self.is_ready.load(Ordering::Relaxed) {
            tracing::info!("{}", if is_ready { "ready" } else { "not ready" });
            self.publish(is_ready).await;
        }
        Ok(Duration::from_millis(if is_ready { 250 } else { 25 }))
    }
}

/// As `readyz`, once the store has had all that it missed before this start. If no store is
/// current, as when every disk is full, clients must still get in to mend that.
async fn current(State(health): State<Health>) -> (StatusCode, String) {
    let (node, has_caught_up) = (&health.node, &health.has_caught_up);
    let view = node.view();
    if health.is_ready.load(Ordering::Relaxed)
        && !has_caught_up.load(Ordering::Relaxed)
        && view.topology.is_storage_node(&node.name)
    {
        let is_settled = |debts: &Debts| !debts.owed.contains_key(&node.name);
        let told = match node.replicas().debts(&view, DEBTS_PATIENCE, is_settled).await {
            Ok(told) => told,
            Err(error) => {
                return (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {error}\n"));
            }
        };
        let is_current =
            |name: &Name| view.topology.is_filled(name) && !told.debts.owed.contains_key(name);
        if is_current(&node.name) {
            // The stores that have not answered may owe it something, so it asks again.
            let is_filled = |name: &Name| view.topology.is_filled(name);
            let is_heard = |n_val| check_heard(&told.silent, is_filled, view.ring(), n_val).is_ok();
            has_caught_up.store(view.catalog.n_vals().into_iter().all(is_heard), Ordering::Relaxed);
        } else if view
            .topology
            .storage_nodes()
            .any(|name| node.is_storing(name) && is_current(name))
        {
            let why =
                "not ready: its store is being refilled, or is owed writes that it has missed\n";
            return (StatusCode::SERVICE_UNAVAILABLE, why.to_owned());
        }
    }
    readyz(State(health)).await
}

async fn readyz(State(health): State<Health>) -> (StatusCode, String) {
    if health.is_ready.load(Ordering::Relaxed) {
        return (StatusCode::OK, "ok\n".to_owned());
    }
    let troubles = health.node.report().troubles.into_values();
    let trouble = troubles.map(|trouble| format!("{}; {}", trouble.reason, trouble.remedy)).next();
    let why = trouble.or(health.node.serving().err().map(|error| error.message));
    let unreached = || "most members have not reached it at its advertised address".to_owned();
    let why = why.or_else(|| (!health.has_been_reached()).then(unreached));
    let why = why.map(|why| format!(": {why}")).unwrap_or_default();
    (StatusCode::SERVICE_UNAVAILABLE, format!("not ready{why}\n"))
}

async fn metrics(State(health): State<Health>) -> Result<impl IntoResponse, StatusCode> {
    health.node.refresh_metrics();
    let text = health.node.metrics.encode().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text,
    ))
}
