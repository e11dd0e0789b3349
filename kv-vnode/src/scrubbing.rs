//! A vnode's part in scrubs.
//!
//! 1. Suspect each bucket in which a backend TTL or a cut may have killed records, and any hints.
//! 2. Before a scrub, take dead values out of the records that compaction must keep.
//! 3. Have [`crate::leftovers`] deal with what the store holds for others.
//!
//! Invariant: a scrub finds whatever is dead either overwritten, deleted, or removed by a filter.

use std::sync::Arc;

use kv_core::layout::keys;
use kv_core::policy::garbage::AFTER_A_CUT;
use kv_core::{Result, View, ensure};
use kv_scrub::Keeper;
use kv_store::{Batch, Command, Family, Owner};

use crate::handle::Handle;
use crate::schema::{DATA, HINTS, OBJECTS, rules_of};
use crate::shedding::IsDue;
use crate::state::State;

struct SuspectTheDead(Arc<View>);

impl Command<State> for SuspectTheDead {
    /// The prefixes of the buckets that need step 2, each with the cuts that it will see to.
    type Reply = Vec<(Vec<u8>, Option<u64>)>;

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<Self::Reply> {
        let (view, agreed, ledgers) = (&*self.0, self.0.agreed(), &mut state.ledgers);
        let is_spread_late = state.store.node.deadline().outruns_the_spread(agreed);
        let (mut to_shed, mut reported) = (Vec::new(), Vec::new());
        ledgers.split_off_special_buckets(view);
        for (prefix, ledger) in ledgers.iter_mut() {
            let rules = rules_of(view, prefix)?;
            let may_have_dead = ledger.may_have_dead(rules, agreed);
            kv_cluster::planted!("unsuspected-expiry", let may_have_dead = false);
            if may_have_dead {
                DATA.iter().for_each(|family| batch.suspect(family, prefix));
            }
            let unshed_cuts = ledger.unshed_cuts(rules);
            if (may_have_dead && is_spread_late)
                || unshed_cuts.is_some()
                || ledger.may_have_unlisted_dead(rules, agreed)
                || ledger.garbage_bytes(rules, agreed) == AFTER_A_CUT
            {
                to_shed.push((prefix.clone(), unshed_cuts));
            }
            reported
                .extend(ledger.with_cuts_reported(rules, agreed).map(|it| (prefix.clone(), it)));
        }
        reported.into_iter().for_each(|(prefix, ledger)| *ledgers.edit(&prefix) = ledger);
        if !state.hints.is_empty() {
            batch.suspect(HINTS, &[]);
        }
        Ok(to_shed)
    }
}

struct NoteShed(Vec<u8>, u64);

impl Command<State> for NoteShed {
    type Reply = ();

    fn apply(self, State { ledgers, .. }: &mut State, _: &mut Batch) -> Result<()> {
        if ledgers.has(&self.0) {
            ledgers.edit(&self.0).note_shed(self.1);
        }
        Ok(())
    }
}

impl Keeper for Handle {
    type State = State;

    const DIRECTORY: &'static str = "vnode";
    const BY_BUCKET: &'static [Family] = DATA;

    fn owner(&self) -> &Arc<Owner<State>> {
        &self.owner
    }

    async fn watch(&self) -> Result<()> {
        self.owner.ask(SuspectTheDead(self.store.serving_view()?)).await.map(drop)
    }

    async fn let_go(&self) -> Result<()> {
        let view = self.store.serving_view()?;
        let is_due: IsDue = |rules, head, view| {
            rules.outlives_a_cut_sibling(head)
                || rules.is_left_to_a_job(head)
                || rules.has_unlisted_dead(head, view.times.agreed)
                || rules.outlives_its_values(head, view.agreed())
        };
        let mut is_complete = self.shed_hints(&view).await?.is_complete;
        for (prefix, cuts) in self.owner.ask(SuspectTheDead(view.clone())).await? {
            let shed = self.shed(&view, OBJECTS, keys::starting_with(&prefix), is_due).await?;
            is_complete &= shed.is_complete;
            if let Some(cuts) = cuts.filter(|_| shed.is_complete) {
                self.owner.ask(NoteShed(prefix, cuts)).await?;
            }
        }
        self.drop_leftovers(&view).await?;
        self.forget_deleted_feeds().await?;
        ensure!(is_complete, DiskFull, "the disk has no room to take dead values out of records");
        Ok(())
    }
}

impl Handle {
    /// Returns when no file holds what was dead under these prefixes before the call.
    pub async fn scrub(&self, prefixes: impl Iterator<Item = Vec<u8>>) -> Result<()> {
        self.store.check_filled(&self.store.node.view())?;
        self.store.rewrites.for_a_job(self.store.scrubs.scrub(prefixes)).await
    }
}
