//! Sends records to a store that may have some of them: heads first, and values only where they
//! are lacking.

use kv_core::replica::Replica;
use kv_core::{Address, Name, Reason, Result};
use proto::internal::{Write, WriteRequest};

use crate::store::Store;

pub struct Sent {
    /// For each record, whether it changed anything.
    pub outcomes: Vec<Result<bool>>,
    pub busy: bool,
}

impl Store {
    pub async fn send_heads_first(
        &self,
        target: &Name,
        records: &[&(Address, Replica)],
        template: &WriteRequest,
    ) -> Result<Sent> {
        let mut sent = Sent { outcomes: vec![Ok(false); records.len()], busy: false };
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
            let response = self.node.write_all(target, request).await?;
            sent.busy |= response.busy;
            for (&place, outcome) in places.iter().zip(response.outcomes) {
                sent.outcomes[place] = outcome.into_result().map(|outcome| outcome.is_changed());
            }
            let lacks_value = |error: &kv_core::Error| error.reason == Reason::StaleCopy;
            places.retain(|&place| sent.outcomes[place].as_ref().is_err_and(lacks_value));
        }
        Ok(sent)
    }
}
