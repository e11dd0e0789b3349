//! The end of a schedule: with no more faults, the replicas must agree, and an erased key must
//! leave no trace.

use kv_core::replication::replica::Replica;

use crate::reaper::Reaper;
use crate::schedule::Schedule;
use crate::world::{At, Checked, FALLBACK, MAX_OFFSET, Store, Violation};

impl Schedule {
    pub fn all_primaries(&self) -> Vec<At> {
        self.world.stores.keys().copied().filter(|at| at.1 != FALLBACK).collect()
    }

    /// Each pair of primaries that changes flow between.
    fn pairs(&self) -> Vec<(At, At)> {
        let is_linked =
            |from: At, to: At| to.0 == from.0 || self.world.links.contains(&(from.0, to.0));
        let from_each = |from| self.all_primaries().into_iter().map(move |to| (from, to));
        self.all_primaries()
            .into_iter()
            .flat_map(from_each)
            .filter(|&(from, to)| is_linked(from, to))
            .collect()
    }

    fn settle(&mut self, with_anti_entropy: bool) -> Checked {
        for _ in 0..6 {
            self.world.time = self.world.time.plus(4 * MAX_OFFSET);
            for at in self.world.stores.keys().copied().collect::<Vec<_>>() {
                self.world.learn(at);
                self.refill(at)?;
                self.hand_off(at.0);
                std::mem::take(&mut self.network)
                    .into_iter()
                    .try_for_each(|message| self.deliver(message))?;
                self.world.beat(at);
            }
            for at in self.all_primaries() {
                self.world.carry_note(at)?;
                self.world.ship(at)?;
            }
            for (from, to) in self.pairs().into_iter().filter(|_| with_anti_entropy) {
                self.world.offer(to, None, &self.world.read(from))?;
            }
        }
        Ok(())
    }

    /// Notes, hints and outboxes alone must have brought each replica every change.
    fn check_nobody_is_behind(&self) -> Checked {
        for (from, to) in self.pairs() {
            let (source, target) = (self.world.read(from).object, self.world.read(to).object);
            let mut merged = target.clone();
            merged.merge(&source);
            let mut differences = merged.ahead_of(&target).chain(target.beyond(&merged));
            if differences
                .any(|sibling| !self.world.is_dead(sibling) && !self.world.is_replaced(sibling))
            {
                return Err(Violation::Behind);
            }
        }
        Ok(())
    }

    pub fn heal(&mut self) -> Checked {
        self.settle(false)?;
        if !self.world.has_lost_a_disk {
            self.check_nobody_is_behind()?;
        }
        self.settle(true)?;
        for (from, to) in self.pairs() {
            let (source, target) = (self.world.read(from).object, self.world.read(to).object);
            self.world.check_kept(to.0, source.beyond(&target))?;
        }
        self.check_held_everywhere()?;
        self.release();
        self.settle(true)?;
        for at in self.all_primaries() {
            let tombstone = self.world.read(at).object.erased(self.world.wall(at));
            self.world.doom(at.0, &tombstone);
            self.world.offer(at, None, &Replica::unproven(tombstone))?;
        }
        self.settle(true)?;
        for at in [self.all_primaries(), self.all_primaries()].concat() {
            let Some(mut reaper) = Reaper::start(&self.world, at) else { continue };
            while reaper.step(&mut self.world)? {}
        }
        self.settle(true)?;
        let is_clean = |store: &Store| store.disk.record.is_none() && store.disk.hints.is_empty();
        if self.world.stores.values().all(is_clean) {
            Ok(())
        } else {
            Err(Violation::TombstoneStays)
        }
    }
}
