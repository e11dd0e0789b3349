//! Takes a backup.
//!
//! 1. Wait until every store is current, no partition is moving and no hint is waiting.
//! 2. Have each store write a checkpoint.
//! 3. Have each write the audit trail, and then the manifest, which lists every file of each.
//!
//! Invariant: from the first checkpoint to the last, no write from before the job changes stores
//! and no tombstone is reaped. So together they hold every such write, and every such delete.

use std::collections::BTreeMap;

use kv_core::cluster::audit::Query;
use kv_core::cluster::backup::{Files, Manifest, Request, TRAIL};
use kv_core::records::encoding::FORMAT;
use kv_core::{Error, Name, Reason, Result, Stamp, View};
use kv_rpc::unlimited;
use proto::Wire;
use proto::internal::BackupRequest;
use proto::internal::vnode_client::VnodeClient;

use crate::run::{LONG_CALL, Run, SAVE_INTERVAL};

impl Run {
    pub async fn back_up(&self) -> Result<()> {
        loop {
            let view = self.node.view();
            let mut blockers = self.hints_before(&view, Stamp::MAX).await;
            blockers.extend(self.node.transfer_blocker(&view));
            self.block(blockers.clone());
            if blockers.is_empty() {
                match self.write_backup(&view).await {
                    Ok(()) => return Ok(()),
                    Err((_, error)) if error.reason == Reason::InvalidArgument => {
                        return Err(error);
                    }
                    Err((name, error)) => self.block(vec![self.failure_blocker(&name, &error)]),
                }
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    async fn write_backup(&self, view: &View) -> Result<(), (Name, Error)> {
        let id = format!("{}-{}", self.node.cluster_id().unwrap_or_default(), self.id);
        let request = Request {
            id: id.clone(),
            directory: self.spec.directory.clone(),
            trail: None,
            manifest: None,
        };
        let files = self.ask_each_store(view, &request).await?;
        let after = self.node.view();
        if after.topology.layout != view.topology.layout {
            return Err((
                self.node.name.clone(),
                Reason::Conflict.because("partitions began to move"),
            ));
        }
        // The later catalog has the type of every record in the checkpoints.
        let (ring, catalog) = (view.ring().clone(), (*after.catalog).clone());
        let past_the_end = Query { after: u64::MAX, ..Query::default() };
        let trail = self.node.events(&past_the_end).await;
        let audit = trail.map_err(|error| (self.node.name.clone(), error))?.span;
        let copy = Request { trail: Some(audit.clone()), ..request.clone() };
        let copies = self.ask_each_store(view, &copy).await?;
        let mut sums = copies.into_iter().map(|(name, mut files)| (name, files.remove(TRAIL)));
        let audit_file = sums.next().and_then(|(_, sum)| sum);
        if let Some((name, _)) = sums.find(|(_, sum)| *sum != audit_file) {
            return Err((name, Reason::Conflict.because("it was given another audit trail")));
        }
        let manifest = Some(Manifest {
            format: FORMAT,
            id,
            began: self.spec.start,
            ring,
            catalog,
            files,
            audit,
            audit_file,
        });
        self.ask_each_store(view, &Request { manifest, ..request }).await.map(drop)
    }

    async fn ask_each_store(
        &self,
        view: &View,
        request: &Request,
    ) -> Result<BTreeMap<Name, Files>, (Name, Error)> {
        let mut files = BTreeMap::new();
        for name in view.topology.storage_nodes() {
            let request: BackupRequest = request.to_wire();
            let ask =
                |link| async move { unlimited!(VnodeClient::new(link)).backup(request).await };
            let written = self.node.call(name, LONG_CALL, ask).await.and_then(Files::from_wire);
            files.insert(name.clone(), written.map_err(|error| (name.clone(), error))?);
        }
        Ok(files)
    }
}
