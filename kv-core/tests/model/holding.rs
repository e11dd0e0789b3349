//! A hold on the key: its placing, its jobs and its release, and the check that it holds.

use kv_core::control::{CatalogChange, Command};
use kv_core::policy::catalog::{Change, Edit};
use kv_core::policy::filter::Filter;
use kv_core::policy::holds::{Hold, HoldEdit, Phase};
use kv_core::policy::scope::Scope;
use kv_core::records::vector::Dot;
use kv_core::{Object, Sibling};
use rand::RngExt;

use crate::schedule::Schedule;
use crate::world::{At, Checked, FALLBACK, MAX_OFFSET, Violation, World};

const NAME: &str = "case";

impl World {
    fn holds(&self) -> Vec<Hold> {
        self.controls[0].view.catalog.holds().map(|hold| Hold::clone(hold)).collect()
    }

    pub fn is_placing(&self) -> bool {
        self.holds().iter().any(|hold| hold.phase == Phase::Placing)
    }

    /// Every cluster commits it at once, and the stores learn of it when they will.
    fn edit_holds(&mut self, edit: &HoldEdit, is_settling: bool) {
        // Past every agreed time, so that the clusters date it alike.
        self.time = self.time.plus(MAX_OFFSET);
        let at = if is_settling { self.time.plus(2 * MAX_OFFSET) } else { self.time };
        let change =
            Change { bucket_type: "default".into(), bucket: None, edit: Edit::Hold(edit.clone()) };
        for cluster in 0..self.controls.len() {
            let change = CatalogChange::new(change.clone(), at);
            self.commit(cluster, Command::ChangeCatalog(Box::new(change))).unwrap();
        }
    }

    fn records(&self) -> impl Iterator<Item = &Object> {
        self.stores.values().flat_map(|store| &store.disk.record)
    }
}

impl Schedule {
    pub fn place(&mut self) {
        if self.world.holds().iter().all(|hold| !hold.stands()) {
            let filter = Filter::over(Scope::new("", Some("b"))).into();
            let hold = Hold { name: NAME.to_owned(), filter, ..Hold::default() };
            self.world.edit_holds(&HoldEdit::Place(Box::new(hold)), false);
        }
    }

    pub fn release(&mut self) {
        let world = &mut self.world;
        if world.holds().iter().any(Hold::stands) {
            let held = world.held.take().unwrap_or_default();
            world.seen.overdue +=
                u64::from(held.iter().any(|dot| world.is_dead(&world.written[dot])));
            world.edit_holds(&HoldEdit::Release(NAME.to_owned()), false);
        }
    }

    /// A job's round, which may stop halfway. The last waits for all that is owed.
    pub fn see_holds_through(&mut self) -> Checked {
        let stores: Vec<At> = self.world.stores.keys().copied().collect();
        let mut is_whole = true;
        for &at in &stores {
            self.refill(at)?;
            self.world.learn(at);
            if at.1 != FALLBACK {
                self.expire(at)?;
                self.world.carry_note(at)?;
                self.world.ship(at)?;
            }
            is_whole &= self.world.is_filled(at);
            if self.world.rng.random_bool(0.05) {
                return Ok(());
            }
        }
        let mut disks = self.world.stores.values().map(|store| &store.disk);
        if !is_whole || disks.any(|disk| disk.owes_since.or(disk.unsent_since).is_some()) {
            return Ok(());
        }
        for Hold { id, phase, since, .. } in self.world.holds() {
            if !matches!(phase, Phase::Pinned(_)) {
                self.world.edit_holds(&HoldEdit::Settle { hold: id, since }, true);
            }
            if phase == Phase::Placing {
                self.bring_into_force();
            }
        }
        Ok(())
    }

    fn is_removed(&self, sibling: &Sibling) -> bool {
        let hints = self.world.stores.values().flat_map(|store| store.disk.hints.values());
        let in_flight = self.network.iter().map(|message| &message.copy.object);
        self.world.records().chain(hints).chain(in_flight).any(|it| it.removes(sibling.dot))
    }

    /// It covers what shows, unless a removal of that is under way.
    fn bring_into_force(&mut self) {
        let (world, rules) = (&self.world, World::rules(&self.world.controls[0].view));
        let shown = world.records().flat_map(|record| rules.visible(record, world.time));
        let is_safe = |it: &&Sibling| !world.is_doomed(it) && !self.is_removed(it);
        let dots = Vec::from_iter(shown.filter(is_safe).map(|sibling| sibling.dot));
        self.world.held.get_or_insert_default().extend(dots);
    }

    fn held(&self) -> impl Iterator<Item = Dot> {
        self.world.held.iter().flatten().copied()
    }

    pub fn check_held(&self) -> Checked {
        let (world, rules) = (&self.world, World::rules(&self.world.controls[0].view));
        let is_kept = |dot| {
            let mut copies = world.records().filter_map(|record| record.sibling(dot));
            !self.is_removed(&world.written[&dot])
                && (world.has_lost_a_disk || copies.any(|copy| !rules.is_dead(copy, world.time)))
        };
        self.held().find(|&dot| !is_kept(dot)).map_or(Ok(()), |dot| Err(Violation::NotHeld(dot)))
    }

    /// After healing, what any source has is at every primary.
    pub fn check_held_everywhere(&self) -> Checked {
        self.check_held()?;
        let has = |at: At, dot| self.world.read(at).object.sibling(dot).is_some();
        let is_missing =
            |&dot: &Dot| has((0, 0), dot) && !self.all_primaries().iter().all(|&at| has(at, dot));
        self.held().find(is_missing).map_or(Ok(()), |dot| Err(Violation::NotHeld(dot)))
    }
}
