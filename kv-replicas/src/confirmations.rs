//! The senders' side of [`kv_core::replication::debt`]: telling the stores that noted a write where
//! it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use kv_cluster::Node;
use kv_core::Name;
use proto::internal::ConfirmRequest;
use proto::internal::confirm_request::Confirmation;

use crate::replicas::HasReplicas;

/// By the stores that have the writes, and then by the store that gave the tickets.
#[derive(Default)]
pub(crate) struct Confirmations(BTreeMap<Vec<Name>, BTreeMap<Name, Vec<u64>>>);

impl Confirmations {
    /// Takes the tickets that stores gave for one write, and where that write is stored.
    pub fn add(&mut self, tickets: Vec<(Name, u64)>, mut stored_at: Vec<Name>) {
        stored_at.sort_unstable();
        let by_store = self.0.entry(stored_at).or_default();
        for (store, ticket) in tickets {
            by_store.entry(store).or_default().push(ticket);
        }
    }

    pub fn send(self, node: &Arc<Node>) {
        let mut requests = BTreeMap::<_, ConfirmRequest>::new();
        for (stored_at, by_store) in self.0 {
            for (store, tickets) in by_store {
                let stored_at = stored_at.iter().map(ToString::to_string).collect();
                requests
                    .entry(store)
                    .or_default()
                    .confirmations
                    .push(Confirmation { stored_at, tickets });
            }
        }
        for (store, request) in requests {
            let sender = node.clone();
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
