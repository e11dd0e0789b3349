//! The jobs that restore from a backup, and that prune backups. Storage nodes do their work.

use kv_core::Result;
use kv_core::cluster::errand::Errand;
use kv_replicas::HasReplicas;
use kv_replicas::errands::is_lasting;

use crate::persisting::Setback;
use crate::run::Run;

const RESTORE_KEYS: usize = 1024;

impl Run {
    pub async fn restore(&self) -> Result<()> {
        let mut runner = None;
        loop {
            let from = self.progress.lock().spot.unwrap_or_default();
            let errand =
                Errand::Restore { job: self.id, from, keys: self.pace.page_keys(RESTORE_KEYS) };
            let step = || async {
                let done = self.node.replicas().run_anywhere(&errand, runner.as_ref()).await;
                // The backup may be on the one node that is away.
                done.map_err(|failures| match &failures[..] {
                    [(_, first), ..] if failures.iter().all(|(_, it)| is_lasting(it)) => {
                        first.clone().into()
                    }
                    _ => Setback::Passing(failures),
                })
            };
            let (name, findings) = self.persist(step).await?;
            {
                let mut progress = self.progress.lock();
                progress.counts += findings.counts;
                progress.spot = findings.next.or(progress.spot);
            }
            if findings.next.is_none() {
                return Ok(());
            }
            runner = Some(name);
            drop(
                self.pace
                    .admit((findings.counts.changed + findings.counts.skipped) as usize)
                    .await?,
            );
        }
    }

    pub async fn prune(&self) -> Result<()> {
        let (repository, errand) = (self.spec.place()?, Errand::Prune(self.id));
        let step = || async {
            let (found, failures) = self.node.replicas().run_at(&repository, &errand).await;
            // What a node that is away has on a disk of its own stays on the register.
            let is_whole = failures.is_empty();
            let found = Setback::unless_any((found, failures))?;
            let removed = found.iter().map(|it| it.counts.changed).max().unwrap_or_default();
            self.progress.lock().counts.changed += removed;
            Ok(self.note_gone(if is_whole { found } else { Vec::new() }).await?)
        };
        self.persist(step).await
    }
}
