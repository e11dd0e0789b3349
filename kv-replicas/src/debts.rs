//! The readers' side of [`kv_core::replication::debt`]: asking who is behind.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use kv_core::replication::debt::Debts;
use kv_core::{Name, Reason, Result, Stamp, View};
use proto::Wire;
use proto::internal::DebtsRequest;
use tokio::time::Instant;

use crate::replicas::Replicas;

const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Told {
    pub debts: Debts,
    /// The stores that did not tell theirs.
    pub silent: BTreeSet<Name>,
    /// One of those is up and sound, and may tell when it is asked again.
    awaits_some: bool,
}

impl Replicas<'_> {
    /// Who may lack a write that was acknowledged before the call. Writes in flight are owed for a
    /// moment, so it asks again until `is_enough`, or until its patience ends.
    pub async fn debts(
        self,
        view: &View,
        patience: Duration,
        is_enough: impl Fn(&Debts) -> bool,
    ) -> Result<Told> {
        let began = Instant::now();
        let mut told = self.debts_noted_by(view, Stamp::MAX).await?;
        let asked_at = told.debts.clock;
        while (told.awaits_some || !is_enough(&told.debts)) && began.elapsed() < patience {
            tokio::time::sleep(POLL).await;
            told = self.debts_noted_by(view, asked_at).await?;
        }
        Ok(told)
    }

    async fn debts_noted_by(self, view: &View, time: Stamp) -> Result<Told> {
        let request = DebtsRequest { noted_by: time.0 };
        let ask =
            |name| self.vnode(name, move |mut vnode| async move { vnode.debts(request).await });
        let asks: Vec<_> = view.topology.storage_nodes().map(ask).collect();
        let mut told = Told::default();
        for (name, answer) in view.topology.storage_nodes().zip(join_all(asks).await) {
            match answer {
                Ok(answer) => told.debts.join(&Debts::from_wire(answer)?),
                Err(error) => {
                    tracing::debug!(%error, "a store did not tell its debts");
                    told.awaits_some |=
                        error.reason != Reason::Corrupt && self.node.is_storing(name);
                    told.silent.insert(name.clone());
                }
            }
        }
        kv_cluster::planted!("trusted-replica", let told = Told { debts: Debts::default(), ..told });
        Ok(told)
    }
}
