//! Notes, outboxes and the spread that follows from them.

use kv_core::Stamp;
use kv_core::control::{Command, Tick};
use kv_core::replication::replica::Replica;
use rand::RngExt;

use crate::world::{At, Checked, Flaw, MAX_OFFSET, PRIMARIES, World};

impl World {
    pub fn note(&mut self, at: At) {
        if self.flaw != Some(Flaw::NoNotes) || !PRIMARIES.contains(&at.1) {
            let now = self.stamp(at);
            self.store(at).disk.owes_since.get_or_insert(now);
        }
    }

    pub fn queue_for_peers(&mut self, at: At) {
        let now = self.stamp(at);
        self.store(at).disk.unsent_since.get_or_insert(now);
    }

    /// Offers a primary a copy that is new to its cluster, which it then owes to the other.
    pub fn offer_news(&mut self, at: At, copy: &Replica) -> Checked<bool> {
        let before = self.stores[&at].disk.record.clone();
        let is_taken = self.offer(at, None, copy)?;
        if self.stores[&at].disk.record != before {
            self.note(at);
        }
        Ok(is_taken)
    }

    pub fn carry_note(&mut self, at: At) -> Checked {
        if self.stores[&at].disk.owes_since.is_some()
            && self.offer((at.0, 1 - at.1), None, &self.read(at))?
        {
            self.store(at).disk.owes_since = None;
        }
        Ok(())
    }

    /// A delivery counts once one primary of the peer has it.
    pub fn ship(&mut self, at: At) -> Checked {
        if self.stores[&at].disk.unsent_since.is_none() {
            return Ok(());
        }
        let mut is_delivered = true;
        for &(_, peer) in self.links.iter().filter(|(from, _)| *from == at.0) {
            let primary = self.rng.random_range(0..2);
            is_delivered &= self.offer_news((peer, primary), &self.read(at))?;
        }
        self.store(at).disk.unsent_since.take_if(|_| is_delivered);
        Ok(())
    }

    pub fn sample_spread(&mut self, cluster: usize) {
        let has_peers = |at: &At| self.links.iter().any(|(from, _)| *from == at.0);
        let senders = self.stores.iter().filter(|(at, _)| has_peers(at));
        let delivered = senders.filter_map(|(_, store)| store.disk.unsent_since);
        let shared = self.controls.iter().map(|control| control.view.shared());
        let least = shared.chain(delivered).fold(Stamp::MAX, Stamp::min);
        let (taken_by, others) = (self.time.plus(MAX_OFFSET), self.controls.len() - 1);
        if let Some(spread) = self.rounds[cluster].observe(least, taken_by, others) {
            self.commit(cluster, Command::Tick(Tick { spread, ..Tick::default() })).unwrap();
        }
    }
}
