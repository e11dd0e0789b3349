//! The reaper: it carries the messages of the protocol in [`kv_core::reap`].
//!
//! A tombstone that is spent is simply removed wherever it can be. Any other is removed only
//! after every primary has fsynced it and the fence is committed.
//!
//! Invariant: a failure at any step leaves tombstones behind, and never a value uncovered.

use kv_core::control::Command;
use kv_core::encoding::encode;
use kv_core::reap::{self, Answer, Fence};
use kv_core::replica::Replica;
use kv_core::{Address, Object, Result, Stamp, View};
use proto::internal::Write;
use proto::internal::write::Action;

use crate::round::{Heads, Tally};
use crate::run::Run;

/// Tombstones, each with its place in the page.
type Batch<'a> = Vec<(usize, &'a Address, &'a Object)>;

fn writes<'a>(
    batch: &Batch<'a>,
    write: impl Fn(&Address, &Object) -> Write,
) -> Vec<(usize, &'a Address, Write)> {
    batch.iter().map(|&(at, address, tombstone)| (at, address, write(address, tombstone))).collect()
}

impl Run {
    pub async fn reap(&self, view: &View, heads: &Heads) -> Result<Tally> {
        let (mut spent, mut settled) = (Batch::new(), Batch::new());
        let usable: Vec<_> =
            view.ring().nodes().iter().filter(|name| self.node.is_readable(name, view)).collect();
        for (at, (address, tombstone)) in heads.iter().enumerate() {
            if view.catalog.rules_at(address)?.is_spent(tombstone, view.times.agreed) {
                spent.push((at, address, tombstone));
            } else if let Some(absent) =
                view.primaries(address)?.iter().find(|name| !usable.contains(name))
            {
                self.missed(
                    absent,
                    kv_core::Reason::NotReady.because("it cannot vouch for tombstones"),
                );
            } else if reap::is_settled(tombstone, view.times.settled) {
                settled.push((at, address, tombstone));
            }
        }

        let mut tally = Tally::new(heads.len());
        let removals = writes(&spent, |address, tombstone| {
            Write::new(address, Action::ReapSpent(encode(tombstone).into()))
        });
        self.tally(&mut tally, self.send(view, &removals, false).await?);
        if !settled.is_empty() {
            self.fence(view, &settled).await?;
            let removals = writes(&settled, |address, tombstone| {
                Write::new(address, Action::Reap(encode(tombstone).into()))
            });
            // Each primary waits for this later view, which holds the fence.
            self.tally(&mut tally, self.send(&self.node.view(), &removals, false).await?);
        }
        Ok(tally)
    }

    /// Steps 2 and 3.
    async fn fence(&self, view: &View, batch: &Batch<'_>) -> Result<()> {
        let merges = writes(batch, |address, tombstone| {
            Write::merge(address, &Replica::unproven(tombstone.clone()))
        });
        let mut answers = Vec::new();
        for (node, share) in self.send(view, &merges, true).await? {
            let (_, response) = share?;
            response
                .outcomes
                .into_iter()
                .try_for_each(|outcome| outcome.into_result().map(drop))?;
            answers.push(Answer { node, epoch: response.epoch, clock: Stamp(response.clock) });
        }
        let (topology, fence) =
            (view.topology.changed_at, Fence::new(answers.iter(), view.times.settled));
        self.node.propose(Command::CommitFence { topology, fence, answers }).await.map(drop)
    }
}
