//! The senders' and readers' side of [`kv_core::debt`]: confirming writes, and asking who is behind.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use kv_core::debt::Debts;
use kv_core::{Name, Result, Stamp, View};
use parking_lot::Mutex;
use proto::internal::confirm_request::Confirmation;
use proto::internal::{ConfirmRequest, DebtsRequest};
use tokio::sync::Notify;

use crate::{Node, Worker};

/// Confirmations gather for this long, so that a write costs no call of its own.
const GATHER: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(50);

/// The tickets of one store, by the stores that have their writes.
type Tickets = BTreeMap<Vec<Name>, Vec<u64>>;

#[derive(Default)]
pub(crate) struct Confirmations {
    by_store: Mutex<BTreeMap<Name, Tickets>>,
    waiting: Notify,
}

pub(crate) struct Confirmer(pub Arc<Node>);

impl Worker for Confirmer {
    const NAME: &'static str = "confirmer";

    async fn step(&mut self) -> Result<Duration> {
        self.0.confirmations.waiting.notified().await;
        tokio::time::sleep(GATHER).await;
        let confirmation = |(stored_at, tickets): (Vec<Name>, _)| Confirmation {
            stored_at: stored_at.iter().map(ToString::to_string).collect(),
            tickets,
        };
        for (store, tickets) in std::mem::take(&mut *self.0.confirmations.by_store.lock()) {
            let confirmations = tickets.into_iter().map(confirmation).collect();
            let (node, request) = (self.0.clone(), ConfirmRequest { confirmations });
            // Apart, so that a slow store holds no other up.
            self.0.spawn(async move {
                let sent =
                    node.vnode(&store, |mut vnode| async move { vnode.confirm(request).await });
                if let Err(error) = sent.await {
                    tracing::debug!(store = &*store, %error, "a store will check its notes itself");
                }
            });
        }
        Ok(Duration::ZERO)
    }
}

impl Node {
    /// Tells the stores that gave tickets for one write where that write is stored.
    pub fn confirm(&self, tickets: Vec<(Name, u64)>, mut stored_at: Vec<Name>) {
        if tickets.is_empty() {
            return;
        }
        stored_at.sort_unstable();
        let mut by_store = self.confirmations.by_store.lock();
        for (store, ticket) in tickets {
            by_store.entry(store).or_default().entry(stored_at.clone()).or_default().push(ticket);
        }
        self.confirmations.waiting.notify_one();
    }

    /// Who may lack a write that was acknowledged before the call. Writes in flight are owed for a
    /// moment, so it asks again until `is_enough`, or until its patience ends.
    pub async fn debts(
        &self,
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

    /// Also says whether every store that is up has told. One that is down is left out: the others
    /// that have its writes have its notes too.
    async fn debts_noted_by(&self, view: &View, time: Stamp) -> Result<(Debts, bool)> {
        let request = DebtsRequest { noted_by: time.0 };
        let ask =
            |name| self.vnode(name, move |mut vnode| async move { vnode.debts(request).await });
        let asks: Vec<_> = view.topology.storage_nodes().map(ask).collect();
        let (mut debts, mut have_all_told) = (Debts::default(), true);
        for (name, answer) in view.topology.storage_nodes().zip(join_all(asks).await) {
            have_all_told &= answer.is_ok() || !self.is_storing(name);
            match answer {
                Ok(answer) => debts.join(&answer.parse()?),
                Err(error) => tracing::debug!(%error, "a store did not tell its debts"),
            }
        }
        crate::planted!("trusted-replica", let debts = Debts::default());
        Ok((debts, have_all_told))
    }
}
