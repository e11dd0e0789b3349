//! A reaper that takes one step at a time, so that anything can happen between two.

use kv_core::control::Command;
use kv_core::replication::reap::{self, Answer, Fence};
use kv_core::replication::replica::Replica;
use kv_core::{Object, Stamp};

use crate::world::{At, Checked, Flaw, PRIMARIES, World, name};

#[derive(Clone, Copy)]
enum Step {
    Merge(At),
    Check(At),
    Commit(usize),
    Remove(At),
    RemoveSpent(At),
}

pub struct Reaper {
    tombstone: Object,
    settled: Stamp,
    topologies: Vec<u64>,
    answers: Vec<(usize, Answer)>,
    /// The next is last.
    steps: Vec<Step>,
}

impl Reaper {
    /// Starts on the tombstone at a primary, if there is one that may be reaped.
    pub fn start(world: &World, at: At) -> Option<Self> {
        let tombstone = world.stores[&at].disk.record.clone().filter(Object::is_tombstone)?;
        let is_local = world.flaw == Some(Flaw::LocalReap);
        let clusters = if is_local { at.0..at.0 + 1 } else { 0..world.controls.len() };
        let primaries =
            || clusters.clone().flat_map(|cluster| PRIMARIES.map(|node| (cluster, node)));
        let settled_at = |cluster: usize| {
            let view = &world.controls[cluster].view;
            view.times.settled.min(if world.leads(at.0, cluster) {
                Stamp::MAX
            } else {
                view.shared()
            })
        };
        let settled = clusters.clone().map(settled_at).min()?;
        let is_reached =
            |other: &At| world.leads(at.0, other.0) || world.flaw == Some(Flaw::MergesUpstream);
        let mut steps: Vec<_> = if World::rules(&world.stores[&at].view)
            .is_spent(&tombstone, world.agreed(at))
        {
            PRIMARIES.map(|node| Step::RemoveSpent((at.0, node))).into()
        } else if reap::is_settled(&tombstone, settled) && primaries().all(|at| world.is_filled(at))
        {
            let commits = clusters.clone().map(Step::Commit);
            primaries()
                .map(|at| if is_reached(&at) { Step::Merge(at) } else { Step::Check(at) })
                .chain(commits)
                .chain(primaries().filter(is_reached).map(Step::Remove))
                .collect()
        } else {
            return None;
        };
        steps.reverse();
        let topologies =
            world.controls.iter().map(|control| control.view.topology.changed_at).collect();
        Some(Self { tombstone, settled, topologies, answers: Vec::new(), steps })
    }

    /// Returns whether there is more to do.
    pub fn step(&mut self, world: &mut World) -> Checked<bool> {
        match self.steps.pop() {
            None => return Ok(false),
            Some(step @ (Step::Merge(at) | Step::Check(at))) => {
                if matches!(step, Step::Check(_)) {
                    if reap::would_remove(&self.tombstone, &world.read(at).object) {
                        return Ok(false);
                    }
                } else if world.flaw != Some(Flaw::NoStepTwo) {
                    world.offer_news(at, &Replica::unproven(self.tombstone.clone()))?;
                }
                let answer = Answer {
                    node: name(at.1),
                    clock: world.mark(at),
                    epoch: world.stores[&at].epoch,
                };
                self.answers.push((at.0, answer));
            }
            Some(Step::Commit(cluster)) => {
                let fence = Fence::new(self.answers.iter().map(|(_, answer)| answer), self.settled);
                let own = self.answers.iter().filter(|(of, _)| *of == cluster);
                let (topology, answers) =
                    (self.topologies[cluster], own.map(|(_, answer)| answer.clone()).collect());
                return Ok(world
                    .commit(
                        cluster,
                        Command::CommitFence {
                            topology,
                            fence,
                            answers,
                            among: Default::default(),
                        },
                    )
                    .is_ok());
            }
            Some(step @ (Step::Remove(at) | Step::RemoveSpent(at))) => {
                world.learn(at);
                let store = &world.stores[&at];
                let is_spent =
                    |record| World::rules(&store.view).is_spent(record, world.agreed(at));
                let removable = |record| {
                    reap::removes(record, &self.tombstone)
                        && (matches!(step, Step::Remove(_)) || is_spent(record))
                };
                if store.disk.record.as_ref().is_some_and(removable) {
                    world.seen.reaps += 1;
                    world.forget(at, matches!(step, Step::Remove(_)))?;
                }
            }
        }
        Ok(true)
    }
}
