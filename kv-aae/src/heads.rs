//! The stored heads and the trees over them, with the commands that change both.
//!
//! Invariant: a tree is the XOR of the stored heads that it has loaded. Each change XORs out the
//! head that is stored, not one that the log names, so applying a change twice is harmless.

use std::path::Path;
use std::sync::Arc;

use kv_core::base::limits::{PAGE_BYTES, Room};
use kv_core::layout::keys;
use kv_core::layout::tree::{self, CACHED_SIZE};
use kv_core::records::encoding::{decode_head, encode};
use kv_core::scans::fold::listed_time;
use kv_core::{Address, Object, Result, View};
use kv_store::{Batch, Command, Db, Disk, Family, FamilySpec, LogDamage, Seen};
use proto::internal::{ClocksRequest, ClocksResponse, Entry, HashesRequest};

use crate::trees::{TOGGLES, Trees};

pub const BY_SEGMENT: Family = "by segment";
/// The LMD index. It holds the whole head, so a fold reads nothing else.
pub const BY_TIME: Family = "by time";

const LOAD_PAGE: usize = 65_536;
const PRUNE_PAGE: usize = 4096;
const REMOVED: &str = "removed";

/// How much the store has been changed.
#[derive(Clone, Copy)]
pub struct Wear {
    /// Counts the batches that changed something.
    pub commits: u64,
    /// The heads removed since the last compaction.
    pub removed: u64,
}

pub struct Heads {
    pub db: Arc<Db>,
    trees: Trees,
    /// A store that has no trees yet has them made a page at a time, between changes. This is the
    /// first key that is not in them.
    unloaded: Option<Vec<u8>>,
    pub wear: Wear,
    /// Whether the stored trees may have toggles of heads that have gone.
    has_traces: bool,
}

impl kv_store::State for Heads {}

impl Heads {
    pub fn open(disk: &Arc<dyn Disk>, path: &Path) -> Result<Self> {
        let specs = [
            FamilySpec { point_reads: true, ..FamilySpec::named(BY_SEGMENT) },
            FamilySpec::named(BY_TIME),
            FamilySpec::named(TOGGLES),
        ];
        let db = Arc::new(Db::open(disk, path, &specs, LogDamage::LosesTheRest)?);
        db.check_files()?;
        let wear = Wear { commits: 0, removed: db.meta(REMOVED)?.unwrap_or(0) };
        let trees = Trees::load(&db)?;
        Ok(Self { db, unloaded: (!trees.is_stored).then(Vec::new), trees, wear, has_traces: true })
    }

    fn toggle(&mut self, n_val: u32, address: &Address, hash: u32) {
        self.trees.toggle(n_val, tree::segment(address, CACHED_SIZE), hash);
    }

    /// Stores the latest head of each address, or removes it if it belongs in no tree.
    pub fn store(
        &mut self,
        batch: &mut Batch,
        view: &View,
        mut heads: Vec<(Address, Object)>,
    ) -> Result<()> {
        assert!(batch.is_empty(), "the head that is XORed out must be the latest");
        // In key order, neighbouring reads and writes share blocks and memtable paths.
        heads.sort_by(|(a, _), (b, _)| (a.placement_hash(), a).cmp(&(b.placement_hash(), b)));
        let before = self.wear;
        let mut latest = heads.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last);
        let stored =
            latest.try_for_each(|(address, head)| self.store_one(batch, view, address, head));
        // What is in the batch is committed after a failure too.
        self.trees.save(batch);
        self.wear.commits += u64::from(!batch.is_empty());
        if self.wear.removed != before.removed {
            batch.set_meta(REMOVED, &self.wear.removed);
        }
        stored
    }

    fn store_one(
        &mut self,
        batch: &mut Batch,
        view: &View,
        address: &Address,
        head: &Object,
    ) -> Result<()> {
        self.db.disk().give_way();
        let rules = view.catalog.rules_at(address)?;
        let (n_val, partition) = (rules.props.n_val, view.ring().partition(address));
        let key = keys::by_segment(n_val, address);
        let old = self.db.get_with(BY_SEGMENT, &key, decode_head)?;
        let new = Some(head).filter(|head| rules.is_in_trees(head));
        if old.as_ref() == new {
            return Ok(());
        }
        if let Some(old) = &old {
            batch.delete(BY_TIME, &keys::timed(address, partition, listed_time(old)));
            self.wear.removed += 1;
            self.has_traces = true;
        }
        match new.map(encode) {
            Some(value) => {
                batch.put(BY_SEGMENT, &key, &value);
                batch.put(BY_TIME, &keys::timed(address, partition, listed_time(head)), &value);
            }
            None => batch.delete(BY_SEGMENT, &key),
        }
        if self.unloaded.as_ref().is_none_or(|unloaded| key < *unloaded) {
            let hash =
                old.iter().chain(new).fold(0, |sum, head| sum ^ tree::hash(address, head, 0));
            self.toggle(n_val, address, hash);
        }
        Ok(())
    }

    pub fn clear(&mut self, batch: &mut Batch) -> Result<()> {
        for family in [BY_SEGMENT, BY_TIME] {
            if self.db.first_key(&[family], &keys::everything())?.is_some() {
                batch.delete_range(family, &keys::everything());
                batch.suspect(family, &[]);
            }
        }
        self.wear.removed += u64::from(u32::MAX);
        self.trees.clear(batch);
        self.unloaded = None;
        Ok(())
    }
}

/// Loads another page into the trees, and says whether they are complete.
pub struct LoadTrees;

impl Command<Heads> for LoadTrees {
    type Reply = bool;

    fn apply(self, heads: &mut Heads, batch: &mut Batch) -> Result<bool> {
        let Some(from) = &heads.unloaded else { return Ok(true) };
        let (mut page, room) = (Vec::new(), &mut Room::new(LOAD_PAGE, 4 * PAGE_BYTES));
        heads.unloaded =
            heads.db.page(&[BY_SEGMENT], &keys::everything(), from, room, |key, value| {
                let (n_val, address) = keys::parse_by_segment(key)?;
                page.push((n_val, tree::hash(&address, &decode_head(value)?, 0), address));
                Ok(Seen::Taken(key.len()))
            })?;
        page.iter().for_each(|(n_val, hash, address)| heads.toggle(*n_val, address, *hash));
        if heads.unloaded.is_none() {
            heads.trees.condense(batch);
        }
        Ok(heads.unloaded.is_none())
    }
}

/// Takes the toggles of removed heads out of the stored trees: each tells a part of its key's hash.
pub struct Condense;

impl Command<Heads> for Condense {
    type Reply = ();

    fn apply(self, heads: &mut Heads, batch: &mut Batch) -> Result<()> {
        if heads.unloaded.is_none() && std::mem::take(&mut heads.has_traces) {
            heads.trees.condense(batch);
        }
        Ok(())
    }
}

/// Gives the hash of each branch or, with `segments`, of each segment of each.
pub struct Hash(pub HashesRequest);

impl Command<Heads> for Hash {
    type Reply = Vec<u32>;

    fn apply(self, heads: &mut Heads, _: &mut Batch) -> Result<Vec<u32>> {
        heads.trees.of(self.0.n_val).hashes(&self.0.branches, self.0.segments)
    }
}

/// Takes off the removals that a compaction has dealt with.
pub struct Compacted(pub u64);

impl Command<Heads> for Compacted {
    type Reply = ();

    fn apply(self, heads: &mut Heads, batch: &mut Batch) -> Result<()> {
        heads.wear.removed -= self.0;
        batch.set_meta(REMOVED, &heads.wear.removed);
        Ok(())
    }
}

/// A page of the removals of heads that were dropped or excluded, and where to go on.
pub fn unwanted(
    db: &Db,
    view: &View,
    prefix: &[u8],
    from: &[u8],
) -> Result<(Vec<Entry>, Option<Vec<u8>>)> {
    let (mut removals, room) = (Vec::new(), &mut Room::new(PRUNE_PAGE, PAGE_BYTES));
    let next = db.page(&[BY_TIME], &keys::starting_with(prefix), from, room, |key, value| {
        let (bucket_type, bucket, rest) = keys::split_bucket(key)?;
        if view.catalog.rules(bucket_type, Some(bucket))?.is_in_trees(&decode_head(value)?) {
            return Ok(Seen::Passed);
        }
        let address = Address::new(bucket_type, bucket, keys::key_after(rest, keys::TIME_INFIX)?)?;
        removals.push(Entry::head(&address, &Object::default()));
        Ok(Seen::Taken(key.len()))
    })?;
    Ok((removals, next))
}

pub fn clocks(db: &Db, request: &ClocksRequest) -> Result<ClocksResponse> {
    let (mut heads, room) = (Vec::new(), &mut Room::new(request.limit as usize, PAGE_BYTES));
    for &segment in &request.segments {
        let range = keys::starting_with(&keys::segment_prefix(request.n_val, segment));
        let next = db.page(&[BY_SEGMENT], &range, &request.from, room, |key, value| {
            heads.push(Entry::head(&keys::parse_by_segment(key)?.1, &decode_head(value)?));
            Ok(Seen::Taken(key.len() + 2 * value.len()))
        })?;
        if next.is_some() {
            return Ok(ClocksResponse { heads, next: next.map(Into::into) });
        }
    }
    Ok(ClocksResponse { heads, next: None })
}
