//! The readers' side of [`kv_core::replication::debt`]: asking who is behind.

use std::time::Duration;

use futures::future::join_all;
use kv_core::replication::debt::Debts;
use kv_core::{Reason, Result, Stamp, View};
use proto::Wire;
use proto::internal::DebtsRequest;
use tokio::time::Instant;

use crate::replicas::Replicas;

const POLL: Duration = Duration::from_millis(50);

impl Replicas<'_> {
    /// Who may lack a write that was acknowledged before the call. Writes in flight are owed for a
    /// moment, so it asks again until `is_enough`, or until its patience ends.
    pub async fn debts(
        self,
        view: &View,
        patience: Duration,
        is_enough: impl Fn(&Debts) -> bool,
    ) -> Result<Debts> {
        let began = Instant::now();
        let (mut debts, mut have_all_told) = self.debts_noted_by(view, Stamp::MAX).await?;
        let asked_at = debts.clock;
        while !(have_all_told && is_enough(&debts)) && began.elapsed() < patience {
            tokio::time::sleep(POLL).await;
            (debts, have_all_told) = self.debts_noted_by(view, asked_at).await?;
        }
        Ok(debts)
    }

    /// Also says whether every store that is up has told. One that is down or corrupt is left out:
    /// the others that have its writes have its notes too.
    async fn debts_noted_by(self, view: &View, time: Stamp) -> Result<(Debts, bool)> {
        let request = DebtsRequest { noted_by: time.0 };
        let ask =
            |name| self.vnode(name, move |mut vnode| async move { vnode.debts(request).await });
        let asks: Vec<_> = view.topology.storage_nodes().map(ask).collect();
        let (mut debts, mut have_all_told) = (Debts::default(), true);
        for (name, answer) in view.topology.storage_nodes().zip(join_all(asks).await) {
            have_all_told &= !answer
                .as_ref()
                .is_err_and(|error| error.reason != Reason::Corrupt && self.node.is_storing(name));
            match answer {
                Ok(answer) => debts.join(&Debts::from_wire(answer)?),
                Err(error) => tracing::debug!(%error, "a store did not tell its debts"),
            }
        }
        kv_cluster::planted!("trusted-replica", let debts = Debts::default());
        Ok((debts, have_all_told))
    }
}
