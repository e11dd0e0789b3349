//! The eraser.
//!
//! For a request, it sends every primary the tombstone of exactly what the scan saw. For expiry
//! it only names the keys, and each vnode tests what is dead by its own view.
//!
//! Invariant: neither removes a version that was written after it was inspected. The vnodes spare
//! what is held.

use kv_core::control::{BackupChange, Command};
use kv_core::records::encoding::encode;
use kv_core::scans::fold::Select;
use kv_core::{Address, Object, Result, Sibling, Stamp, View};
use proto::internal::Write;
use proto::internal::write::Action;

use crate::turn::{Heads, Tally, Turn};

impl Turn<'_> {
    /// Whether it is a purge's second scan of an index.
    pub fn is_for_hidden_terms(&self, select: &Select) -> bool {
        self.job.spec.filter.index.is_some()
            && matches!(select, Select::Erasable { hidden_too: true, .. })
    }

    pub async fn erase(&self, view: &View, select: &Select, heads: &Heads) -> Result<Tally> {
        let start = self.job.spec.start;
        // A term that only a hidden sibling carries says nothing of those that show.
        let spares_the_shown = self.is_for_hidden_terms(select);
        let keys = view.newly_found(
            self.job.id,
            self.job.spec.finds(heads.iter().filter(|_| !spares_the_shown)),
        );
        if !keys.is_empty() {
            let found = BackupChange::Found { job: self.job.id, keys };
            self.node.propose(Command::ChangeBackups(found)).await?;
        }
        let tally = self.send_each(view, select, heads, |address, head, now| {
            let rules = view.catalog.rules_at(address)?;
            let shown = rules.visible(head, start).filter(|it| !it.pins.awaits_purge);
            let shown = Vec::from_iter(shown.filter(|_| spares_the_shown).map(|it| it.dot));
            let spares = |it: &Sibling| match self.job.spec.filter.left_by_holds {
                true => !rules.is_left_by_holds(it),
                false => {
                    !it.precedes_erase(start, self.job.spec.task.is_purge())
                        || shown.contains(&it.dot)
                }
            };
            let mut erased = head.erased_but(spares, now.max(start));
            erased.purged_at = erased.purged_at.max(self.job.spec.task.is_purge().then_some(start));
            kv_cluster::planted!("unconditional-erase",
                let erased = Object { deleted_before: now, ..head.erased(now) });
            Ok(Write::new(address, Action::Delete(encode(&erased).into())))
        });
        tally.await
    }

    pub async fn expire(&self, view: &View, select: &Select, heads: &Heads) -> Result<Tally> {
        self.send_each(view, select, heads, |address, _, _| {
            Ok(Write::new(address, Action::Expire(true)))
        })
        .await
    }

    async fn send_each(
        &self,
        view: &View,
        select: &Select,
        heads: &Heads,
        write: impl Fn(&Address, &Object, Stamp) -> Result<Write>,
    ) -> Result<Tally> {
        let now = self.node.clock.now()?;
        let writes = heads.iter().map(|(address, head)| write(address, head, now));
        let writes = writes.collect::<Result<Vec<_>>>()?.into_iter().enumerate().collect();
        let mut tally = Tally::new(heads.len());
        self.send(view, writes, matches!(select, Select::Overdue { .. }), &mut tally).await?;
        Ok(tally)
    }
}
