//! Holds a node back from its data directory while its cluster could still run an earlier release.

use std::sync::Arc;

use anyhow::Result;
use kv_cluster::release::{Company, Gate};
use kv_cluster::{Node, serve_cluster};
use kv_rpc::Listener;
use tokio_util::sync::CancellationToken;

use crate::data_dir::DataDir;

/// Says whether the node may go on; it may have been told to stop instead.
pub async fn wait_for_the_others(
    node: &Arc<Node>,
    port: &mut Listener,
    dir: &DataDir,
) -> Result<bool> {
    let control = dir.store("control");
    let company = match control.exists().then(|| kv_control::company_on_disk(&control)) {
        Some(Ok(company)) => company,
        Some(Err(error)) => {
            tracing::warn!(%error, "the members cannot be read; going by the initial ones");
            Company::default()
        }
        None => Company::default(),
    };
    let (gate, ended) = (Gate::new(node), CancellationToken::new());
    let passing = async {
        let passed = node.draining.run_until_cancelled(gate.pass(company)).await;
        ended.cancel();
        Ok(passed.is_some())
    };
    let answering = serve_cluster(node.clone(), port, gate.routes(), &ended);
    Ok(tokio::try_join!(passing, answering)?.0)
}
