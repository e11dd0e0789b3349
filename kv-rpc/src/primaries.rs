//! Sends a batch of writes to the primaries of their keys.

use futures::future::{join_all, try_join_all};
use kv_core::peer::Vouched;
use kv_core::reap::Answer;
use kv_core::{Address, Name, Result, Stamp, View, ensure};
use proto::internal::{Origin, Write, WriteRequest, WriteResponse};

use crate::Node;

/// One primary, the places in the batch of the writes that it was sent, and its answer.
pub type Share = (Name, Vec<usize>, Result<WriteResponse>);

impl Node {
    /// Each primary waits for `view` before it applies its share.
    pub async fn write_primaries(
        &self,
        view: &View,
        mut request: WriteRequest,
    ) -> Result<Vec<Share>> {
        let writes = std::mem::take(&mut request.writes);
        let addresses = writes
            .iter()
            .map(|write| Address::from_joined(&write.address))
            .collect::<Result<Vec<_>>>()?;
        let send = |(name, places): (Name, Vec<usize>)| {
            let writes = places.iter().map(|&at| writes[at].clone()).collect();
            let share = WriteRequest { writes, view_version: view.version, ..request.clone() };
            async move {
                let response = self.write_all(&name, share).await;
                (name, places, response)
            }
        };
        let sends: Vec<_> =
            Self::by_holder(view, addresses.iter())?.into_iter().map(send).collect();
        let shares = join_all(sends).await;
        self.confirm_shares(&shares, writes.len());
        Ok(shares)
    }

    fn confirm_shares(&self, shares: &[Share], writes: usize) {
        let mut each = vec![(Vec::new(), Vec::new()); writes];
        for (name, places, response) in shares {
            let outcomes = response.iter().flat_map(|response| &response.outcomes);
            for (&at, outcome) in places.iter().zip(outcomes).filter(|(_, o)| o.error.is_none()) {
                let (tickets, stored_at) = &mut each[at];
                tickets.extend(outcome.ticket.map(|ticket| (name.clone(), ticket)));
                stored_at.push(name.clone());
            }
        }
        each.into_iter().for_each(|(tickets, stored_at)| self.confirm(tickets, stored_at));
    }

    /// Every store fsyncs, under `view`, and answers with its clock.
    pub async fn answers(&self, view: &View) -> Result<Vec<Answer>> {
        let ask = async |node: &Name| {
            let (origin, view_version) = (Origin::Job.into(), view.version);
            let request =
                WriteRequest { origin, answer: true, view_version, ..WriteRequest::default() };
            let WriteResponse { epoch, clock, .. } = self.write_all(node, request).await?;
            Ok(Answer { node: node.clone(), epoch, clock: Stamp(clock) })
        };
        try_join_all(view.topology.storage_nodes().map(ask).collect::<Vec<_>>()).await
    }

    /// Step 2 of a reap: every primary merges or checks the tombstones, fsyncs, and answers.
    pub async fn vouch(&self, view: &View, writes: Vec<Write>) -> Result<Vouched> {
        let request = WriteRequest {
            writes,
            origin: Origin::Job.into(),
            answer: true,
            ..WriteRequest::default()
        };
        let mut vouched = Vouched::default();
        for (node, places, response) in self.write_primaries(view, request).await? {
            ensure!(
                view.topology.is_filled(&node),
                NotReady,
                "the store of {node} is being refilled"
            );
            let response = response?;
            for (at, outcome) in places.into_iter().zip(response.outcomes) {
                vouched.contradicted.extend(outcome.into_result()?.is_contradicted().then_some(at));
            }
            vouched.answers.push(Answer {
                node,
                epoch: response.epoch,
                clock: Stamp(response.clock),
            });
        }
        Ok(vouched)
    }
}
