//! A gateway's lanes to the stores, and its confirmations to them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Node;
use kv_core::{Name, Result};
use parking_lot::{Mutex, RwLock};
use proto::internal::{Outcome, Read, Write};
use tokio::sync::Notify;

use crate::confirmations::Confirmations;
use crate::lane::{Haste, Lane};

/// Confirmations gather for this long, so that a write costs no call of its own.
const GATHER: Duration = Duration::from_millis(50);

/// Writes that fsync have their own lane, so that the others do not wait for the disk.
struct ToStore {
    reads: Lane<Read>,
    writes: Lane<Write>,
    synced_writes: Lane<Write>,
}

pub struct Lanes {
    pub node: Arc<Node>,
    stores: RwLock<BTreeMap<Name, ToStore>>,
    confirmations: Mutex<Confirmations>,
    has_confirmations: Notify,
}

impl Lanes {
    pub fn start(node: &Arc<Node>) -> Arc<Self> {
        let (stores, confirmations, has_confirmations) = Default::default();
        let lanes = Arc::new(Self { node: node.clone(), stores, confirmations, has_confirmations });
        node.spawn(lanes.clone().keep_confirming());
        lanes
    }

    async fn keep_confirming(self: Arc<Self>) {
        loop {
            self.has_confirmations.notified().await;
            tokio::time::sleep(GATHER).await;
            std::mem::take(&mut *self.confirmations.lock()).send(&self.node);
        }
    }

    /// Tells the stores that gave tickets for one write where that write is stored.
    pub fn confirm(&self, tickets: Vec<(Name, u64)>, stored_at: Vec<Name>) {
        if !tickets.is_empty() {
            self.confirmations.lock().add(tickets, stored_at);
            self.has_confirmations.notify_one();
        }
    }

    fn to<T>(&self, name: &Name, submit: impl FnOnce(&ToStore) -> T) -> T {
        if let Some(lanes) = self.stores.read().get(name) {
            return submit(lanes);
        }
        let (node, view, mut stores) = (&self.node, self.node.view(), self.stores.write());
        stores.retain(|known, _| view.topology.members.contains_key(known));
        submit(stores.entry(name.clone()).or_insert_with(|| ToStore {
            reads: Lane::spawn(node, name, false),
            writes: Lane::spawn(node, name, false),
            synced_writes: Lane::spawn(node, name, true),
        }))
    }

    pub fn read(
        &self,
        name: &Name,
        read: Read,
        haste: Haste,
    ) -> impl Future<Output = Result<Outcome>> + use<> {
        self.to(name, |lanes| lanes.reads.submit(read, haste))
    }

    pub fn write(
        &self,
        name: &Name,
        write: Write,
        sync: bool,
        haste: Haste,
    ) -> impl Future<Output = Result<Outcome>> + use<> {
        self.to(name, |lanes| {
            if sync { &lanes.synced_writes } else { &lanes.writes }.submit(write, haste)
        })
    }
}
