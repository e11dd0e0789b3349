//! Reads a backup. Every file is checked against its name as it is read.

use std::sync::Arc;

use futures::future::try_join_all;
use kv_core::cluster::audit::{Check, Event};
use kv_core::cluster::backup::{Contents, MANIFEST, Manifest, Part, Stored};
use kv_core::cluster::place::{Place, WhichLedger};
use kv_core::cluster::purges::Purge;
use kv_core::{Reason, Result, ensure};

use crate::folder::{Folder, Storage};
use crate::home::homes_of;
use crate::ledger::Ledger;
use crate::listing::{Listing, Record, Span, unreadable};
use crate::survey::backups_in;

pub struct Backup {
    pub folder: Folder,
    pub manifest: Manifest,
}

pub struct Verified {
    pub objects: u64,
    pub bytes: u64,
    /// Whether the audit trail was unbroken when it was backed up.
    pub chain: Result<()>,
}

impl Backup {
    pub(crate) async fn at(folder: Folder) -> Result<Option<Self>> {
        Ok(folder.get_document(MANIFEST).await?.map(|manifest| Self { folder, manifest }))
    }

    /// A repository stands for its latest whole backup.
    pub async fn open(storage: &dyn Storage, source: &Place) -> Result<Self> {
        let folder = storage.open(source)?;
        if let Some(backup) = Self::at(folder.clone()).await? {
            return Ok(backup);
        }
        let mut found = backups_in(&folder).await?;
        found.retain(|backup| backup.is_whole);
        ensure!(
            found.iter().all(|backup| backup.lineage == found[0].lineage),
            InvalidArgument,
            "{source} has the backups of several clusters; name one that `ebb backup list {source}` shows"
        );
        let latest = match found.pop() {
            Some(latest) => Self::at(folder.child(latest.place.name())).await?,
            None => None,
        };
        latest.ok_or_else(|| {
            Reason::InvalidArgument.because(format!(
                "{source} is no whole backup, and has none in it: there is no {MANIFEST}"
            ))
        })
    }

    pub fn contents(&self) -> Result<&Contents> {
        self.manifest.contents.as_ref().ok_or_else(|| {
            Reason::InvalidArgument.because(format!(
                "{} has format 1, which only `ebb backup restore` and `ebb backup verify` read; \
                 restore it as a new cluster, and back that up",
                self.folder.place
            ))
        })
    }

    pub(crate) fn homes(&self) -> Result<Folder> {
        let contents = self.contents()?;
        Ok(homes_of(&self.folder, &contents.lineage, contents.is_pooled))
    }

    /// Where its ledger is to be read.
    pub fn ledger_place(&self, which: &WhichLedger) -> Option<Place> {
        let contents = self.manifest.contents.as_ref()?;
        match which {
            WhichLedger::Own => Some(contents.ledger.clone()),
            WhichLedger::At(place) => Some(place.clone()),
            WhichLedger::Without => None,
        }
    }

    /// All that its ledger has now.
    pub async fn purges(
        &self,
        storage: &dyn Storage,
        which: &WhichLedger,
    ) -> Result<Vec<Arc<Purge>>> {
        let Some(place) = self.ledger_place(which) else { return Ok(Vec::new()) };
        let contents = self.contents()?;
        let read = async {
            Ledger::at(&storage.open(&place)?, &contents.lineage)
                .read(&self.manifest.id, contents)
                .await
        };
        read.await.map_err(|error| {
            let reason = match error.reason {
                Reason::RepositoryUnavailable => error.reason,
                _ => Reason::NoLedger,
            };
            reason.because(format!(
                "the erasure ledger at {place} cannot be read ({error}), so purged data could come \
                 back; say where it is with --ledger, or do without it by --without-ledger"
            ))
        })
    }

    pub async fn listing(&self, part: &Part) -> Result<Listing> {
        let node = part.listing.home.split('/').next().unwrap_or_default();
        let loaded = Listing::load(&self.folder, &part.listing).await;
        ensure!(
            loaded.is_ok() || self.folder.names().await?.folders.contains(node),
            InvalidArgument,
            "{} lacks the directory of {node}; copy it from that node",
            self.folder.place
        );
        loaded
    }

    /// In the order of their addresses.
    pub async fn records(&self, span: &Span) -> Result<Vec<Record>> {
        let homes = self.homes()?;
        let loaded =
            try_join_all(Vec::from_iter(span.packs.iter().map(|pack| pack.load(&homes)))).await?;
        let mut records = Vec::new();
        for (pack, all) in span.packs.iter().zip(loaded) {
            let used = all.into_iter().enumerate().filter(|(at, _)| !pack.unused.contains(at));
            records.extend(used.map(|(_, record)| record));
        }
        records.sort_by(|a, b| a.address.cmp(&b.address));
        Ok(records)
    }

    /// One file of its audit trail.
    pub async fn events(&self, file: &Stored) -> Result<Vec<Event>> {
        let lines = self.homes()?.load(file).await?;
        str::from_utf8(&lines).map_err(unreadable)?.lines().map(Event::from_json).collect()
    }

    /// Reads all of the audit trail, and says whether its chain is whole.
    pub async fn check_trail(&self) -> Result<Result<()>> {
        let trail = &self.contents()?.trail;
        let (mut check, mut chain) = (Check::from(trail.span.start.clone()), Ok(()));
        for file in &trail.files {
            let events = self.events(file).await?;
            chain = chain.and_then(|()| events.iter().try_for_each(|event| check.take(event)));
        }
        Ok(chain.and_then(|()| check.finish(&trail.span.end)))
    }

    pub async fn verify(&self) -> Result<Verified> {
        let (homes, mut objects, mut bytes) = (self.homes()?, 0, 0);
        for part in &self.contents()?.parts {
            for span in self.listing(part).await?.spans {
                try_join_all(Vec::from_iter(
                    span.packs.iter().map(|pack| homes.load(&pack.digests)),
                ))
                .await?;
                for record in self.records(&span).await? {
                    record.decode()?;
                    (objects, bytes) = (objects + 1, bytes + record.bytes() as u64);
                }
            }
        }
        Ok(Verified { objects, bytes, chain: self.check_trail().await? })
    }
}
