//! Sends a batch of writes to the primaries of their keys.

use futures::future::{join_all, try_join_all};
use kv_cluster::Fsync;
use kv_core::base::quorum::Quorum;
use kv_core::cluster::peer_calls::Vouched;
use kv_core::replication::reap::Answer;
use kv_core::replication::write::Put;
use kv_core::{Address, Name, Reason, Result, Stamp, View, ensure};
use proto::internal::outcome::Kind;
use proto::internal::write::Action;
use proto::internal::{AttestRequest, Origin, Outcome, Write, WriteRequest, WriteResponse};
use tokio::time::Instant;

use crate::batches::{by_holder, by_node};
use crate::confirmations::Confirmations;
use crate::replicas::Replicas;

/// One primary, the places in the batch of the writes that it was sent, and its answer.
pub type Share = (Name, Vec<usize>, Result<WriteResponse>);

type Tickets = Vec<(Name, u64)>;

/// For each write, the tickets that stores gave for it, and those that have it.
fn stored(shares: &[Share], writes: usize) -> Vec<(Tickets, Vec<Name>)> {
    let mut each = vec![(Vec::new(), Vec::new()); writes];
    for (name, places, response) in shares {
        let outcomes = response.iter().flat_map(|response| &response.outcomes);
        for (&at, outcome) in places.iter().zip(outcomes).filter(|(_, o)| o.error.is_none()) {
            let (tickets, stored_at) = &mut each[at];
            tickets.extend(outcome.ticket.map(|ticket| (name.clone(), ticket)));
            stored_at.push(name.clone());
        }
    }
    each
}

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

    /// Has each Put coordinated by the first primary that can be read, and fsynced by a majority.
    pub async fn put_all(self, view: &View, puts: &[(Address, Put)]) -> Result<Vec<Result<Kind>>> {
        let coordinator = |address: &Address| {
            let mut primaries = view.primaries(address)?.iter();
            let none = || Reason::QuorumNotMet.because("some keys have no primary up");
            primaries.find(|name| self.node.is_readable(name, view)).map(Some).ok_or_else(none)
        };
        let template = WriteRequest {
            origin: Origin::Job.into(),
            sync: true,
            view_version: view.version,
            ..Default::default()
        };
        let coordinate = |(name, places): (Name, Vec<usize>)| {
            let write = |&at: &usize| Write {
                wants_values: true,
                ..Write::new(&puts[at].0, Action::Put((&puts[at].1).into()))
            };
            let request =
                WriteRequest { writes: places.iter().map(write).collect(), ..template.clone() };
            async move { self.write_all(&name, request).await.map(|response| (name, places, response)) }
        };
        let shares = by_node(puts.iter().map(|(address, _)| address), coordinator)?;
        let coordinated = try_join_all(Vec::from_iter(shares.into_iter().map(coordinate))).await?;

        let (mut kinds, mut places, mut writes) =
            (vec![Ok(Kind::Unchanged); puts.len()], Vec::new(), Vec::new());
        let mut tickets = Vec::new();
        for (name, share, response) in coordinated {
            for (at, outcome) in share.into_iter().zip(response.outcomes) {
                let (outcome, (address, put)) = (outcome.into_result(), &puts[at]);
                kinds[at] = outcome.as_ref().map(Outcome::kind).map_err(Clone::clone);
                let Ok(outcome) = outcome else { continue };
                // Also if it was there already: the attempt that stored it may have missed its quorum.
                let Some(mut copy) = outcome.to_replica()? else { continue };
                copy.object
                    .siblings
                    .iter_mut()
                    .for_each(|it| _ = it.body.get_or_insert_with(|| put.body.clone()));
                writes.push(Write {
                    stored_at: Some(name.to_string()),
                    ..Write::merge(address, &copy)
                });
                tickets.push(Vec::from_iter(outcome.ticket.map(|ticket| (name.clone(), ticket))));
                places.push(at);
            }
        }
        let shares = self.write_primaries(view, WriteRequest { writes, ..template }).await?;
        let mut confirmations = Confirmations::default();
        for ((at, tickets), (_, stored_at)) in
            places.into_iter().zip(tickets).zip(stored(&shares, puts.len()))
        {
            let primaries = view.primaries(&puts[at].0)?;
            let stored = primaries.iter().filter(|name| stored_at.contains(name)).count();
            if stored < Quorum::Majority.of(primaries.len()) {
                kinds[at] =
                    Err(Reason::QuorumNotMet.because("too few primaries have stored a value"));
            }
            confirmations.add(tickets, stored_at);
        }
        confirmations.send(self.node);
        Ok(kinds)
    }

    fn confirm_shares(self, shares: &[Share], writes: usize) {
        let mut confirmations = Confirmations::default();
        for (tickets, stored_at) in stored(shares, writes) {
            confirmations.add(tickets, stored_at);
        }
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
