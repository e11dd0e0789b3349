//! A storage node's share of a backup.

use futures::stream::{self, StreamExt, TryStreamExt};
use kv_core::base::limits::PAGE_SIZE;
use kv_core::cluster::audit::Query;
use kv_core::cluster::backup::{Contents, Known, Manifest, Part, TrailCopy, id_of};
use kv_core::cluster::job::JobId;
use kv_core::layout::ring::Partition;
use kv_core::policy::erasure::Deadline;
use kv_core::records::encoding::FORMAT;
use kv_core::{Error, Reason, Result};
use kv_replicas::HasReplicas;
use kv_repository::ledger::Ledger;
use kv_repository::{Base, Record, Writer, survey};
use proto::internal::RecordsRequest;

use crate::runner::Runner;

/// A directory that cannot be made is a mistake in the request, and not an outage.
fn refusing(is_local: bool, advice: &str) -> impl Fn(Error) -> Error {
    move |error| match error.reason {
        Reason::RepositoryUnavailable if is_local => {
            Reason::InvalidArgument.because(error.message).and(advice)
        }
        _ => error,
    }
}

impl Runner {
    pub async fn claim(&self, job: JobId, first_purge: u64) -> Result<()> {
        let backup =
            Known::of(job, &self.job(job)?.spec, &self.node.view(), &self.node.backups().await?)?;
        let (folder, beside) =
            (self.storage.open(&backup.place)?, self.storage.open(&backup.ledger)?);
        let claimed = survey::claim(&folder, &backup).await;
        claimed
            .map_err(refusing(folder.is_local, "choose a directory that the nodes may write to"))?;
        let ledger = Ledger::at(&beside, &backup.lineage);
        let purges = self.node.purges_from(0).await?;
        let made = ledger.bring_up_to_date(self.cluster(), first_purge, &purges).await;
        if made.as_ref().is_err_and(|_| beside.is_local) {
            // So that the command can be given again.
            survey::give_up(&folder).await?;
        }
        made.map_err(refusing(
            beside.is_local,
            "choose another place for the erasure ledger, with --ledger",
        ))
    }

    async fn writer(&self, job: JobId) -> Result<Writer> {
        let (id, register) = (id_of(self.cluster(), self.job(job)?.id), self.node.backups().await?);
        let backup = register.backups.iter().find(|it| it.id == id).cloned();
        let backup = backup.ok_or_else(|| Reason::Conflict.because("the backup has not begun"))?;
        let (folder, mut base) = (self.storage.open(&backup.place)?, None);
        // This node may have been down when the others claimed it.
        survey::claim(&folder, &backup).await?;
        if let Some(earlier) = register.base_in(&backup.place.parent(), self.cluster())
            && let Some(opened) =
                Base::backup_at(folder.parent().child(earlier.place.name()), &earlier.id).await?
        {
            let Deadline(within) = self.node.deadline();
            let purges = self.node.purges_from(earlier.purges + 1).await?.into_iter().collect();
            base =
                Some(Base { backup: opened, purges, overdue_before: backup.began.minus(within) });
        }
        Ok(Writer { folder, backup, node: self.node.name.clone(), base })
    }

    pub async fn write_part(&self, job: JobId, n_val: u32, partition: Partition) -> Result<Part> {
        let (writer, node) = (self.writer(job).await?, &self.node);
        let page = |from: Option<_>| async move {
            let Some(from) = from else { return Ok::<_, Error>(None) };
            let request = RecordsRequest { n_val, partition: partition.into(), from };
            let page = node
                .replicas()
                .vnode(&node.name, |mut it| async move { it.records(request).await })
                .await?;
            let records = page
                .entries
                .into_iter()
                .map(|it| Ok(Record { address: it.address, object: it.object }));
            Ok(Some((stream::iter(records), page.next)))
        };
        let records = stream::try_unfold(Some(Default::default()), page).try_flatten().boxed();
        writer.write_part(n_val, partition, records).await
    }

    /// The chain is not checked: a broken one must not keep the data from being backed up.
    pub async fn write_trail(&self, job: JobId) -> Result<TrailCopy> {
        let writer = self.writer(job).await?;
        let past_the_end = Query { after: u64::MAX, ..Query::default() };
        let mut copy =
            TrailCopy { span: self.node.events(&past_the_end).await?.span, files: Vec::new() };
        let (mut next, end) = (Some(copy.span.start.sequence), copy.span.end.sequence);
        while let Some(after) = next.filter(|after| *after < end) {
            // Files end at the same events in every backup, so only the last is new.
            let limit = PAGE_SIZE - after as usize % PAGE_SIZE;
            let page = self.node.events(&Query { after, limit, ..Query::default() }).await?;
            let events = page.events.iter().filter(|event| event.sequence <= end);
            copy.files
                .push(writer.write_events(events.map(|it| it.to_json() + "\n").collect()).await?);
            next = page.next;
        }
        Ok(copy)
    }

    pub async fn finish(&self, job: JobId, parts: Vec<Part>, trail: TrailCopy) -> Result<()> {
        // A view from after the parts has the type of every record in them.
        let (writer, view) = (self.writer(job).await?, self.node.view());
        let Known { id, lineage, ledger, began, purges, .. } = writer.backup.clone();
        let (kin, key, is_pooled) =
            (view.topology.kin_of_a_backup(), writer.folder.keys.fingerprint(), writer.is_pooled());
        let mut register = self.node.backups().await?;
        register.backups.iter_mut().for_each(|it| it.is_whole |= it.id == id);
        let contents =
            Some(Contents { lineage, ledger, purges, register, kin, key, is_pooled, parts, trail });
        let (ring, catalog) = (view.ring().clone(), (*view.catalog).clone());
        writer.finish(&Manifest { format: FORMAT, id, began, ring, catalog, contents }).await
    }
}
