//! Sends records to a store that may have some of them: heads first, and values only where they
//! are lacking.

use kv_core::replication::replica::Replica;
use kv_core::{Address, Name, Reason, Result};
use kv_replicas::HasReplicas;
use proto::internal::{Write, WriteRequest};

use crate::store::Store;

impl Store {
    /// Whether what is held for a member can go now: to it or, if it has left, to those after it.
    pub fn can_deliver_for(&self, member: &Name) -> bool {
        self.node.is_storing(member) || !self.node.view().topology.is_storage_node(member)
    }

    /// Says for each record whether it changed anything.
    pub async fn send_heads_first(
        &self,
        target: &Name,
        records: &[&(Address, Replica)],
        template: &WriteRequest,
    ) -> Result<Vec<Result<bool>>> {
        let mut sent = vec![Ok(false); records.len()];
        let mut places: Vec<_> = (0..records.len()).collect();
        for with_values in [false, true] {
            if places.is_empty() {
                break;
            }
            let write = |&place: &usize| {
                let (address, copy) = records[place];
                let object = copy.object.clone();
                let object = if with_values { object } else { object.into_head() };
                Write::merge(address, &Replica { object, ..*copy })
            };
            let request =
                WriteRequest { writes: places.iter().map(write).collect(), ..template.clone() };
            let response = self.node.replicas().write_all(target, request).await?;
            for (&place, outcome) in places.iter().zip(response.outcomes) {
                sent[place] = outcome.into_result().map(|outcome| outcome.is_changed());
            }
            let lacks_value = |error: &kv_core::Error| error.reason == Reason::MissingValue;
            places.retain(|&place| sent[place].as_ref().is_err_and(lacks_value));
        }
        Ok(sent)
    }
}
