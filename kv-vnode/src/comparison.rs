//! Finds the writes that other stores missed under format 1, which kept no notes.
//!
//! 1. An upgraded store takes each other one to lack anything, and says so.
//! 2. It compares its trees with that one's, and notes the keys that differ.
//! 3. It then strikes that store off its list.
//!
//! Invariant: a missed write has a note before its store is off the list.

use std::time::Duration;

use kv_cluster::Worker;
use kv_core::{Name, Result};
use kv_replicas::trees::{BRANCHES_PER_STEP, Differ};
use kv_store::{Batch, Command};

use crate::debts::NoteAgain;
use crate::handle::Handle;
use crate::state::State;

const RETRY: Duration = Duration::from_millis(250);
/// Few enough that no comparison of their heads stops short.
const SEGMENTS_PER_STEP: usize = 8;

pub struct Comparison(pub Handle);

/// Takes a member off the list of those still to be compared.
struct StrikeOff(Name);

impl Command<State> for StrikeOff {
    type Reply = ();

    fn apply(self, State { notes, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        let mut members = notes.uncompared.clone();
        members.remove(&self.0);
        notes.set_uncompared(members, batch);
        Ok(())
    }
}

impl Worker for Comparison {
    const NAME: &'static str = "comparison";

    async fn step(&mut self) -> Result<Duration> {
        let members = self.0.owner.look(|state| state.notes.uncompared.clone()).await?;
        if members.is_empty() {
            return std::future::pending().await;
        }
        let mut outcome = Ok(RETRY);
        for member in &members {
            outcome = self.compare(member).await.and(outcome);
        }
        outcome
    }
}

impl Comparison {
    async fn compare(&self, member: &Name) -> Result<()> {
        let (owner, node, view) = (&self.0.owner, &self.0.store.node, self.0.store.node.view());
        for n_val in
            view.catalog.n_vals().into_iter().filter(|_| view.topology.is_storage_node(member))
        {
            let (differ, shared) = Differ::between(node, &view, [&node.name, member], n_val);
            if shared.is_empty() {
                continue;
            }
            for branches in differ.branches(shared).await?.chunks(BRANCHES_PER_STEP) {
                for segments in differ.segments(branches).await?.chunks(SEGMENTS_PER_STEP) {
                    owner.ask(NoteAgain(differ.keys(segments, |_, _| {}).await?)).await?;
                }
            }
        }
        owner.ask(StrikeOff(member.clone())).await
    }
}
