//! The erasure ledger: a file for each purge, and for each cluster one that says which it has had.
//!
//! 1. A backup makes the ledger before it reads any data.
//! 2. A purge adds its own file, and any that are lacking, before it is done.
//! 3. A restore reads every file, and is refused if one is missing or damaged.
//!
//! Invariant: a file is never changed but for the count, which is raised last. So writers need no lock.

use std::sync::Arc;

use futures::stream::{self, StreamExt, TryStreamExt};
use kv_core::cluster::backup::{Contents, LEDGERS, cluster_of};
use kv_core::cluster::purges::{Purge, check_unbroken};
use kv_core::{Reason, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::folder::{AT_ONCE, Folder};

const COUNT: &str = ".count";
const PURGE: &str = ".purge";

/// The numbers of one cluster's purges.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Count {
    first: u64,
    last: u64,
}

pub struct Ledger(Folder);

/// A cluster whose disks have been put back from a copy uses numbers and job ids again.
fn name_of(purge: &Purge) -> String {
    format!("{}-{:08}-{}{PURGE}", purge.cluster, purge.number, purge.start.0)
}

impl Ledger {
    pub fn at(place: &Folder, lineage: &str) -> Self {
        Self(place.child(LEDGERS).child(lineage))
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(self.0.names().await?.files.iter().any(|name| name.ends_with(COUNT)))
    }

    /// Steps 1 and 2. `first` is the cluster's word for where its purges must begin here. All that it
    /// remembers are written, so that a restored cluster can keep them out of imports too.
    pub async fn bring_up_to_date(
        &self,
        cluster: &str,
        first: u64,
        purges: &[Arc<Purge>],
    ) -> Result<()> {
        let (folder, name) = (&self.0, format!("{cluster}{COUNT}"));
        let (known, present) =
            (folder.get_document::<Count>(&name).await?, folder.names().await?.files);
        let purges = Vec::from_iter(purges.iter().filter(|it| it.number > 0).cloned());
        let numbers = || purges.iter().filter(|it| it.cluster == cluster).map(|it| it.number);
        // A ledger that is made again cannot have those that the cluster has forgotten.
        let first = first.max(numbers().min().unwrap_or(0));
        let first = known.map_or(first, |known| known.first.min(first));
        let write = async |purge: &Arc<Purge>| folder.put_document(&name_of(purge), purge).await;
        let writes =
            Vec::from_iter(purges.iter().filter(|it| !present.contains(&name_of(it))).map(write));
        stream::iter(writes).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        let last = numbers().chain(known.map(|it| it.last)).max();
        let count = Count { first, last: last.unwrap_or(first.saturating_sub(1)) };
        // Even if it is the same, or a job that removes old files would take it.
        folder.put_document(&name, &count).await
    }

    /// Step 3, for one backup.
    pub(crate) async fn read(&self, backup: &str, contents: &Contents) -> Result<Vec<Arc<Purge>>> {
        let folder = &self.0;
        let own = format!("{}{COUNT}", cluster_of(backup));
        // The counts come first, as a purge that is recorded meanwhile raises one.
        let mut counts = Vec::new();
        for name in folder.names().await?.files {
            if let Some(cluster) = name.strip_suffix(COUNT) {
                let count: Count = self.load(&name).await?;
                let begins_in_time = name != own || count.first <= contents.purges + 1;
                ensure!(begins_in_time, NoLedger, "it was begun again after this backup");
                counts.push((cluster.to_owned(), count));
            }
        }
        ensure!(
            counts.iter().any(|(cluster, _)| cluster == cluster_of(backup)),
            NoLedger,
            "{} is missing",
            folder.place.child(&own)
        );
        let names = folder.names().await?.files;
        let loads =
            Vec::from_iter(names.iter().filter(|it| it.ends_with(PURGE)).map(|it| self.load(it)));
        let mut purges: Vec<Arc<Purge>> =
            stream::iter(loads).buffered(AT_ONCE).try_collect().await?;
        counts
            .iter()
            .try_for_each(|(cluster, it)| check_unbroken(&purges, cluster, it.first, it.last))?;
        purges.sort_by_key(|purge| purge.start);
        Ok(purges)
    }

    async fn load<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<T> {
        let gone = || Reason::NoLedger.because(format!("{name} has gone"));
        self.0.get_document(name).await?.ok_or_else(gone)
    }
}
