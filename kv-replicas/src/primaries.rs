//! Sends a batch of writes to the primaries of their keys.

use futures::future::{join_all, try_join_all};
use kv_cluster::Fsync;
use kv_core::cluster::peer_calls::Vouched;
use kv_core::replication::reap::Answer;
use kv_core::{Address, Name, Result, Stamp, View, ensure};
use proto::internal::{AttestRequest, Origin, Write, WriteRequest, WriteResponse};
use tokio::time::Instant;

use crate::batches::by_holder;
use crate::confirmations::Confirmations;
use crate::replicas::Replicas;

/// One primary, the places in the batch of the writes that it was sent, and its answer.
pub type Share = (Name, Vec<usize>, Result<WriteResponse>);

impl Replicas<'_> {
    /// Each primary waits for `view` before it applies its share.
    pub async fn write_primaries(
        self,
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
        let sends: Vec<_> = by_holder(view, addresses.iter())?.into_iter().map(send).collect();
        let shares = join_all(sends).await;
        self.confirm_shares(&shares, writes.len());
        Ok(shares)
    }

    fn confirm_shares(self, shares: &[Share], writes: usize) {
        let mut each = vec![(Vec::new(), Vec::new()); writes];
        for (name, places, response) in shares {
            let outcomes = response.iter().flat_map(|response| &response.outcomes);
            for (&at, outcome) in places.iter().zip(outcomes).filter(|(_, o)| o.error.is_none()) {
                let (tickets, stored_at) = &mut each[at];
                tickets.extend(outcome.ticket.map(|ticket| (name.clone(), ticket)));
                stored_at.push(name.clone());
            }
        }
        let mut confirmations = Confirmations::default();
        each.into_iter().for_each(|(tickets, stored_at)| confirmations.add(tickets, stored_at));
        confirmations.send(self.node);
    }

    /// Has a store fsync all that it has taken, under `view`, and its clock with it.
    pub async fn attest(self, store: &Name, view: &View) -> Result<Answer> {
        let (request, asked) = (AttestRequest { view_version: view.version }, Instant::now());
        let answer =
            self.vnode(store, |mut vnode| async move { vnode.attest(request).await }).await?;
        Fsync::Attest.relied_on(store, asked);
        Ok(Answer { node: store.clone(), epoch: answer.epoch, clock: Stamp(answer.clock) })
    }

    pub async fn attest_all(self, view: &View) -> Result<Vec<Answer>> {
        let stores = view.topology.storage_nodes();
        try_join_all(Vec::from_iter(stores.map(|store| self.attest(store, view)))).await
    }

    /// Step 2 of a reap: every primary merges or checks the tombstones, and then attests.
    pub async fn vouch(self, view: &View, writes: Vec<Write>) -> Result<Vouched> {
        let request =
            WriteRequest { writes, origin: Origin::Vouch.into(), ..WriteRequest::default() };
        let (mut vouched, mut answers) = (Vouched::default(), Vec::new());
        for (node, places, response) in self.write_primaries(view, request).await? {
            ensure!(
                view.topology.is_filled(&node),
                NotReady,
                "the store of {node} is being refilled"
            );
            let WriteResponse { outcomes, epoch, .. } = response?;
            for (at, outcome) in places.into_iter().zip(outcomes) {
                vouched.contradicted.extend(outcome.into_result()?.is_contradicted().then_some(at));
            }
            answers.push(async move {
                let answer = self.attest(&node, view).await?;
                ensure!(answer.epoch == epoch, Conflict, "{node} restarted before it had fsynced");
                Ok::<_, kv_core::Error>(answer)
            });
        }
        vouched.answers = try_join_all(answers).await?;
        Ok(vouched)
    }
}
