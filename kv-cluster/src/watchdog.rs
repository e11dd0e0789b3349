//! Notices a store whose disk has stopped answering.
//!
//! 1. Four times a second, look at what the store's busy threads have finished.
//! 2. If some of them have finished nothing for three seconds, name the store in the status.
//! 3. Have the others go round it, unless too few are left to do without it.
//!
//! Invariant: time is counted in looks, so a process that was only paused blames no disk.

use std::sync::Arc;
use std::time::Duration;

use kv_core::base::quorum::Quorum;
use kv_core::cluster::member::Role;
use kv_core::{Error, Reason, Result};

use crate::node::Node;

const LOOK: Duration = Duration::from_millis(250);
const LOOKS_OVERDUE: u32 = 12;

impl Node {
    /// `probe` gives a count of finished work for each group of threads that is busy, for as long as
    /// the store is open.
    pub fn watch_store<const N: usize>(
        self: &Arc<Self>,
        role: Role,
        probe: impl Fn() -> Option<[Option<u64>; N]> + Send + 'static,
    ) {
        let node = self.clone();
        self.spawn(async move {
            let (mut stuck, mut was_overdue) = ([(None, 0); N], false);
            while let Some(counts) = probe() {
                for ((before, looks), count) in stuck.iter_mut().zip(counts) {
                    *looks = if count.is_some() && count == *before {
                        LOOKS_OVERDUE.min(*looks + 1)
                    } else {
                        0
                    };
                    *before = count;
                }
                let is_overdue = stuck.iter().any(|(_, looks)| *looks == LOOKS_OVERDUE);
                if std::mem::replace(&mut was_overdue, is_overdue) || is_overdue {
                    node.judge_store(role, is_overdue);
                }
                tokio::time::sleep(LOOK).await;
            }
        });
    }

    fn judge_store(&self, role: Role, is_overdue: bool) {
        let topic =
            if role == Role::Vnode { "store".to_owned() } else { format!("{} store", role.name()) };
        if is_overdue {
            let reason =
                format!("its {} store has been waiting for its disk for seconds", role.name());
            self.report_trouble(
                &topic,
                reason,
                "check the disk and what else uses it; the store returns by itself",
            );
        } else {
            self.clear_trouble(&topic);
        }
        let is_stalled = is_overdue && (role != Role::Vnode || self.others_can_store());
        if is_stalled != self.is_stalled(role) {
            self.edit_report(|report| match is_stalled {
                true => drop(report.stalled.insert(role)),
                false => drop(report.stalled.remove(&role)),
            });
            self.stalls.notify_waiters();
            self.ping_all();
        }
    }

    /// Otherwise waiting for a slow disk serves clients better than a refusal does.
    fn others_can_store(&self) -> bool {
        let view = self.view();
        let all = view.ring().nodes();
        all.iter().filter(|name| **name != self.name && self.is_storing(name)).count()
            >= Quorum::Majority.of(all.len())
    }

    fn is_stalled(&self, role: Role) -> bool {
        self.report.read().stalled.contains(&role)
    }

    /// Runs a call on a store, unless that is stalled. If it stalls meanwhile, the call fails with
    /// the reason `cut_short`.
    pub async fn unless_stalled<T>(
        &self,
        role: Role,
        cut_short: Reason,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let stalled = |reason: Reason| -> Error {
            reason.because(format!(
                "the {} store of {} is waiting for its disk",
                role.name(),
                self.name
            ))
        };
        let mut change = self.stalls.notified();
        if self.is_stalled(role) {
            return Err(stalled(Reason::NotReady));
        }
        let stall = async {
            loop {
                change.await;
                change = self.stalls.notified();
                if self.is_stalled(role) {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            answer = call => answer,
            () = stall => Err(stalled(cut_short)),
        }
    }
}
