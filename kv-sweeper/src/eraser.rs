//! The eraser.
//!
//! For a request, it sends every primary the tombstone of exactly what the scan saw. For expiry
//! it only names the keys, and each vnode tests what is dead by its own view.
//!
//! Invariant: neither removes a version that was written after it was inspected.

use kv_core::records::encoding::encode;
use kv_core::{Address, Object, Result, Stamp, View};
use proto::internal::Write;
use proto::internal::write::Action;

use crate::run::Run;
use crate::turn::{Heads, Tally};

impl Run {
    pub async fn erase(&self, view: &View, heads: &Heads) -> Result<Tally> {
        let start = self.spec.start;
        let tally = self.send_each(view, heads, |address, head, now| {
            let mut erased = head.erased_up_to(start, now.max(start));
            erased.purged_at = erased.purged_at.max(self.spec.task.is_purge().then_some(start));
            kv_cluster::planted!("unconditional-erase",
                let erased = Object { deleted_before: now, ..head.erased(now) });
            Write::new(address, Action::Delete(encode(&erased).into()))
        });
        let tally = tally.await;
        *self.reaps_until.lock() = self.node.clock.unchecked().max(start);
        tally
    }

    pub async fn expire(&self, view: &View, heads: &Heads) -> Result<Tally> {
        self.send_each(view, heads, |address, _, _| Write::new(address, Action::Expire(true))).await
    }

    async fn send_each(
        &self,
        view: &View,
        heads: &Heads,
        write: impl Fn(&Address, &Object, Stamp) -> Write,
    ) -> Result<Tally> {
        let now = self.node.clock.now()?;
        let writes =
            heads.iter().map(|(address, head)| write(address, head, now)).enumerate().collect();
        let mut tally = Tally::new(heads.len());
        self.send(view, writes, &mut tally).await?;
        Ok(tally)
    }
}
