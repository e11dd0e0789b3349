//! What a sweeper knows of the stores without asking them. One worker watches it for all the jobs
//! that wait for a store.

use std::collections::BTreeMap;

use kv_cluster::Node;
use kv_core::{Name, Stamp};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outlook {
    topology: u64,
    /// The stores that cannot take part in a job, and why.
    absent: Vec<(Name, String)>,
    /// Each store's oldest hint for each member.
    hints: Vec<BTreeMap<Name, Stamp>>,
}

impl Outlook {
    pub fn of(node: &Node) -> Self {
        let view = node.view();
        let stores = || view.topology.storage_nodes();
        let absent = |name: &Name| Some((name.clone(), node.store_blocker(name, &view)?.reason));
        let hints = |name| Some(node.contact(name).current()?.store.as_ref()?.hints.clone());
        Self {
            topology: view.topology.changed_at,
            absent: stores().filter_map(absent).collect(),
            hints: stores().filter_map(hints).collect(),
        }
    }

    /// While this holds, no round can be a job's last.
    pub fn lacks_a_store(&self) -> bool {
        !self.absent.is_empty()
    }
}
