//! The senders' side of [`kv_core::replication::debt`]: telling the stores that noted a write where
//! it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use kv_cluster::Node;
use kv_core::Name;
use proto::internal::ConfirmRequest;
use proto::internal::confirm_request::Confirmation;

use crate::replicas::HasReplicas;

/// The tickets of one store, by the stores that have their writes.
type Tickets = BTreeMap<Vec<Name>, Vec<u64>>;

#[derive(Default)]
pub(crate) struct Confirmations(BTreeMap<Name, Tickets>);

impl Confirmations {
    /// Takes the tickets that stores gave for one write, and where that write is stored.
    pub fn add(&mut self, tickets: Vec<(Name, u64)>, mut stored_at: Vec<Name>) {
        stored_at.sort_unstable();
        for (store, ticket) in tickets {
            self.0.entry(store).or_default().entry(stored_at.clone()).or_default().push(ticket);
        }
    }

    pub fn send(self, node: &Arc<Node>) {
        let confirmation = |(stored_at, tickets): (Vec<Name>, _)| Confirmation {
            stored_at: stored_at.iter().map(ToString::to_string).collect(),
            tickets,
        };
        for (store, tickets) in self.0 {
            let confirmations = tickets.into_iter().map(confirmation).collect();
            let (sender, request) = (node.clone(), ConfirmRequest { confirmations });
            // Apart, so that a slow store holds no other up.
            node.spawn(async move {
                let sent = sender
                    .replicas()
                    .vnode(&store, |mut vnode| async move { vnode.confirm(request).await });
                if let Err(error) = sent.await {
                    tracing::debug!(store = &*store, %error, "a store will check its notes itself");
                }
            });
        }
    }
}
