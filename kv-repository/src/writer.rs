//! Writes a backup, on top of the one before it.
//!
//! 1. Cut a partition's records into spans, where the earlier backup did if possible.
//! 2. Keep each of its packs that is still mostly in use, unless it has a purged record, or one that
//!    has been dead for too long.
//! 3. Send the other records as a new pack, and then the partition's listing.
//!
//! Invariant: a file is sent before any that names it, so a backup with a manifest is whole; and a
//! backup holds nothing of a purge that was recorded before it began.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::pin::pin;

use futures::future::join_all;
use futures::stream::{Stream, TryStreamExt};
use kv_core::cluster::backup::{Known, MANIFEST, Manifest, Part, Stored};
use kv_core::cluster::purges::Purges;
use kv_core::layout::ring::Partition;
use kv_core::{Name, Reason, Result, Stamp};

use crate::backup::Backup;
use crate::folder::Folder;
use crate::home::homes_of;
use crate::listing::{Digest, Listing, Pack, Record, Span, unreadable};

/// A new span ends at this weight. One that has grown is cut at twice as much, and one that has
/// shrunk to a quarter joins the next.
const SPAN_WEIGHT: usize = 4 << 20;
/// What a record weighs besides its bytes.
const RECORD_WEIGHT: usize = 64;
/// At this many packs in a span, the small ones are sent again as one.
const PACKS_MAX: usize = 12;

/// The backup before, and what must not be carried over from it.
pub struct Base {
    pub backup: Backup,
    /// Those that were recorded after it began.
    pub purges: Purges,
    /// A pack that has had unused records since before this is not kept.
    pub overdue_before: Stamp,
}

impl Base {
    /// One that is gone, damaged or under another key is no base, and everything is sent.
    pub async fn backup_at(folder: Folder, id: &str) -> Result<Option<Backup>> {
        let backup = if_usable(Backup::at(folder).await)?.flatten();
        Ok(backup.filter(|it| {
            it.manifest.id == id
                && it.contents().is_ok_and(|own| own.key == it.folder.keys.fingerprint())
        }))
    }
}

pub struct Writer {
    pub folder: Folder,
    pub backup: Known,
    pub node: Name,
    pub base: Option<Base>,
}

/// An earlier pack, and which of a span's records it has.
struct Candidate {
    pack: Pack,
    has: Vec<usize>,
}

fn if_usable<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.reason == Reason::InvalidArgument => {
            tracing::warn!(%error, "a file of the previous backup is not used");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

impl Writer {
    /// S3 has no hard links, so its backups share a pool. One in a directory stands alone.
    pub fn is_pooled(&self) -> bool {
        self.folder.place.is_in_s3()
    }

    fn homes(&self) -> Folder {
        homes_of(&self.folder, &self.backup.lineage, self.is_pooled())
    }

    fn home(&self) -> &str {
        if self.is_pooled() { &self.backup.id } else { &self.node }
    }

    /// Also gives its size.
    async fn send(&self, plain: Vec<u8>) -> Result<(Stored, u64)> {
        let (name, packed) = self.folder.pack(plain).await?;
        let bytes = packed.len() as u64;
        Ok((self.homes().save(self.home(), name, packed).await?, bytes))
    }

    /// Makes a file of the base this backup's too, unless it is missing or has been changed.
    async fn adopt(&self, base: &Backup, file: &Stored) -> Result<Option<Stored>> {
        let from = base.homes()?.child(&file.home);
        if from.tag(&file.name).await?.is_none_or(|tag| tag != file.tag) {
            return Ok(None);
        }
        if self.is_pooled() {
            return Ok(Some(file.clone()).filter(|_| base.contents().is_ok_and(|it| it.is_pooled)));
        }
        let own = self.homes().child(self.home());
        if own.tag(&file.name).await?.is_none()
            && let Err(error) = own.copy_from(&from, &file.name).await
        {
            tracing::debug!(%error, "a file that cannot be linked is written again");
            return Ok(None);
        }
        let tag = own.tag(&file.name).await?;
        Ok(tag.map(|tag| Stored { home: self.home().to_owned(), name: file.name.clone(), tag }))
    }

    /// One file of the audit trail.
    pub async fn write_events(&self, lines: String) -> Result<Stored> {
        let (name, packed) = self.folder.pack(lines.into_bytes()).await?;
        if let Some(Base { backup, .. }) = &self.base
            && let Some(same) = backup.contents()?.trail.files.iter().find(|it| it.name == name)
            && let Some(adopted) = self.adopt(backup, same).await?
        {
            return Ok(adopted);
        }
        self.homes().save(self.home(), name, packed).await
    }

    pub async fn finish(&self, manifest: &Manifest) -> Result<()> {
        self.folder.put_document(MANIFEST, manifest).await
    }

    /// The records are in the order of their addresses, and are not read if an earlier attempt has
    /// finished the part.
    pub async fn write_part(
        &self,
        n_val: u32,
        partition: Partition,
        records: impl Stream<Item = Result<Record>>,
    ) -> Result<Part> {
        let home = format!("{}/part-{n_val}-{partition}", self.node);
        let (listing, file) = match self.folder.child(&home).names().await?.files.pop_first() {
            Some(name) => {
                let file = Stored { home, name, tag: String::new() };
                (Listing::load(&self.folder, &file).await?, file)
            }
            None => {
                let listing =
                    self.write_spans(self.earlier_spans(n_val, partition).await?, records).await?;
                let (name, packed) =
                    self.folder.pack(serde_json::to_vec(&listing).map_err(unreadable)?).await?;
                match listing.objects {
                    0 => (listing, Stored::default()),
                    _ => (listing, self.folder.save(&home, name, packed).await?),
                }
            }
        };
        let Listing { objects, bytes, bytes_sent, .. } = listing;
        Ok(Part { n_val, partition, listing: file, objects, bytes, bytes_sent })
    }

    async fn earlier_spans(&self, n_val: u32, partition: Partition) -> Result<VecDeque<Span>> {
        let Some(Base { backup, .. }) = &self.base else { return Ok(VecDeque::new()) };
        let parts = &backup.contents()?.parts;
        let Some(part) = parts.iter().find(|it| (it.n_val, it.partition) == (n_val, partition))
        else {
            return Ok(VecDeque::new());
        };
        Ok(if_usable(backup.listing(part).await)?.unwrap_or_default().spans.into())
    }

    /// Step 1.
    async fn write_spans(
        &self,
        mut earlier: VecDeque<Span>,
        records: impl Stream<Item = Result<Record>>,
    ) -> Result<Listing> {
        let (mut listing, mut records) = (Listing::default(), pin!(records));
        let (mut span, mut packs, mut weight, mut is_taken) = (Vec::new(), Vec::new(), 0, false);
        while let Some(record) = records.try_next().await? {
            let mut is_past_an_end = false;
            while earlier.pop_front_if(|old| old.last < record.address).is_some() {
                (is_past_an_end, is_taken) = (true, false);
            }
            let within = earlier.front().filter(|old| old.first <= record.address);
            let most = match within {
                _ if is_past_an_end => SPAN_WEIGHT / 4,
                Some(_) if is_taken => 2 * SPAN_WEIGHT,
                Some(_) => SPAN_WEIGHT / 4,
                None => SPAN_WEIGHT,
            };
            if weight >= most {
                self.write_span(
                    std::mem::take(&mut span),
                    std::mem::take(&mut packs),
                    &mut listing,
                )
                .await?;
                (weight, is_taken) = (0, false);
            }
            if let Some(old) = within.filter(|_| !is_taken) {
                packs.extend(old.packs.iter().cloned());
                is_taken = true;
            }
            weight += record.bytes() + RECORD_WEIGHT;
            span.push(record);
        }
        self.write_span(span, packs, &mut listing).await?;
        Ok(listing)
    }

    /// Steps 2 and 3.
    async fn write_span(
        &self,
        records: Vec<Record>,
        earlier: Vec<Pack>,
        listing: &mut Listing,
    ) -> Result<()> {
        let Some((first, last)) = records.first().zip(records.last()) else { return Ok(()) };
        let (first, last) = (first.address.clone(), last.address.clone());
        let digests = Vec::from_iter(records.iter().map(Record::digest));
        let (mut packs, mut is_sent) = (Vec::new(), vec![false; records.len()]);
        if let Some(base) = &self.base {
            for Candidate { pack, has } in self.candidates(base, &digests, earlier).await? {
                if let Some(pack) = self.keep(base, pack, &records).await? {
                    has.into_iter().for_each(|at| is_sent[at] = true);
                    packs.push(pack);
                }
            }
        }
        listing.objects += records.len() as u64;
        listing.bytes += records.iter().map(|record| record.bytes() as u64).sum::<u64>();
        let unsent = records.into_iter().zip(digests).zip(is_sent).filter(|(_, is_sent)| !is_sent);
        let (new, digests): (Vec<Record>, Vec<Digest>) = unsent.map(|(both, _)| both).unzip();
        if !new.is_empty() {
            let encoded =
                self.folder.compute(move || postcard::to_stdvec(&new).map_err(unreadable)).await?;
            let ((records, large), (digests, small)) =
                tokio::try_join!(self.send(encoded), self.send(digests.concat()))?;
            listing.bytes_sent += large + small;
            packs.push(Pack { records, digests, unused: BTreeSet::new(), unused_since: None });
        }
        listing.spans.push(Span { first, last, packs });
        Ok(())
    }

    /// The earlier packs that are worth keeping. No two have the same record.
    async fn candidates(
        &self,
        base: &Base,
        digests: &[Digest],
        earlier: Vec<Pack>,
    ) -> Result<Vec<Candidate>> {
        let homes = base.backup.homes()?;
        let loaded =
            join_all(Vec::from_iter(earlier.iter().map(|pack| homes.load(&pack.digests)))).await;
        let mut wanted: HashMap<&[u8], usize> = digests.iter().map(|it| &it[..]).zip(0..).collect();
        let mut candidates = Vec::new();
        for (pack, theirs) in earlier.into_iter().zip(loaded) {
            let Some(theirs) = if_usable(theirs)? else { continue };
            let places = Vec::from_iter(
                theirs.chunks(size_of::<Digest>()).map(|it| wanted.get(it).copied()),
            );
            let unused = BTreeSet::from_iter((0..places.len()).filter(|&at| places[at].is_none()));
            let unused_since =
                pack.unused_since.or(Some(self.backup.began)).filter(|_| !unused.is_empty());
            if 2 * unused.len() <= places.len()
                && unused_since.is_none_or(|it| it >= base.overdue_before)
            {
                let has = Vec::from_iter(places.into_iter().flatten());
                has.iter().for_each(|&at| _ = wanted.remove(&digests[at][..]));
                candidates.push(Candidate { pack: Pack { unused, unused_since, ..pack }, has });
            }
        }
        if candidates.len() >= PACKS_MAX {
            candidates.retain(|it| it.has.len() * PACKS_MAX >= 2 * digests.len());
        }
        Ok(candidates)
    }

    async fn keep(&self, base: &Base, pack: Pack, span: &[Record]) -> Result<Option<Pack>> {
        if if_usable(has_purged(base, &pack, span).await)? != Some(false) {
            return Ok(None);
        }
        let Some(records) = self.adopt(&base.backup, &pack.records).await? else { return Ok(None) };
        // They were intact a moment ago, whatever their tag says.
        let digests = match self.adopt(&base.backup, &pack.digests).await? {
            Some(digests) => digests,
            None => self.send(base.backup.homes()?.load(&pack.digests).await?.into()).await?.0,
        };
        Ok(Some(Pack { records, digests, ..pack }))
    }
}

/// An earlier version of a purged key need not carry the term, so any key that has gone counts.
async fn has_purged(base: &Base, pack: &Pack, span: &[Record]) -> Result<bool> {
    if pack.unused.is_empty() || base.purges.is_empty() {
        return Ok(false);
    }
    let (records, Manifest { catalog, began, .. }) =
        (pack.load(&base.backup.homes()?).await?, &base.backup.manifest);
    for record in pack.unused.iter().filter_map(|&at| records.get(at)) {
        let (address, mut object) = record.decode()?;
        let has_gone = span.binary_search_by(|it| it.address.cmp(&record.address)).is_err();
        if base.purges.are_over(&address)
            && (has_gone
                || base.purges.cleanse(
                    &address,
                    &mut object,
                    catalog.rules_at(&address)?,
                    *began,
                )?)
        {
            return Ok(true);
        }
    }
    Ok(false)
}
