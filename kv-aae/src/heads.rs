//! The stored heads and the trees over them. Only the follower writes.
//!
//! Invariant: a tree is the XOR of the stored heads that it has loaded. Each change XORs out the
//! head that is stored, not one that the log names, so applying a change twice is harmless.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use kv_core::encoding::{decode_head, encode};
use kv_core::tree::{self, CACHED_SIZE, Tree};
use kv_core::{Address, Object, Result, View, keys};
use kv_store::fold::clipped;
use kv_store::{Batch, Budget, Db, Family, FamilySpec, Flow};
use parking_lot::Mutex;
use proto::internal::{ClocksRequest, ClocksResponse, Entry};

pub const BY_SEGMENT: Family = "by segment";
/// The LMD index. It holds the whole head, so a fold reads nothing else.
pub const BY_TIME: Family = "by time";

const LOAD_PAGE: usize = 65_536;
const PRUNE_PAGE: usize = 4096;

/// The trees are in memory only. After a start they are loaded a page at a time, between changes.
struct Trees {
    by_n_val: BTreeMap<u32, Tree>,
    /// The first key that is not in them yet.
    unloaded: Option<Vec<u8>>,
}

impl Trees {
    fn toggle(&mut self, n_val: u32, address: &Address, hash: u32) {
        let tree = self.by_n_val.entry(n_val).or_insert_with(|| Tree::new(CACHED_SIZE));
        tree.toggle(tree::segment(address, CACHED_SIZE), hash);
    }
}

pub struct Heads {
    pub db: Db,
    trees: Mutex<Trees>,
    /// Counts the batches that changed something.
    pub commits: AtomicU64,
    /// The heads removed since the last compaction.
    pub removed: AtomicU64,
}

impl Heads {
    pub fn open(path: &Path, budget: &Budget) -> Result<Self> {
        let by_segment = FamilySpec { point_reads: true, ..FamilySpec::named(BY_SEGMENT) };
        let db = Db::open(
            path,
            budget,
            &[by_segment, FamilySpec::named(BY_TIME)],
            kv_store::LogDamage::LosesTheRest,
        )?;
        let trees = Mutex::new(Trees { by_n_val: BTreeMap::new(), unloaded: Some(Vec::new()) });
        let removed = AtomicU64::new(db.meta("removed")?.unwrap_or(0));
        Ok(Self { db, trees, commits: AtomicU64::new(0), removed })
    }

    /// Stores the latest head of each address, or removes it if it belongs in no tree.
    pub fn apply(
        &self,
        mut batch: Batch,
        view: &View,
        heads: Vec<(Address, Object)>,
    ) -> Result<()> {
        let (mut toggles, mut removed) = (Vec::new(), 0);
        let latest: HashMap<_, _> = heads.into_iter().collect();
        // In key order, neighbouring reads and writes share blocks and memtable paths.
        let mut latest: Vec<_> = latest.into_iter().collect();
        latest.sort_unstable_by_key(|(address, _)| address.placement_hash());
        for (address, head) in &latest {
            let rules = view.catalog.rules_at(address)?;
            let (n_val, partition) = (rules.props.n_val, view.ring().partition(address));
            let key = keys::by_segment(n_val, address);
            let old = self.db.get_with(BY_SEGMENT, &key, decode_head)?;
            let new = Some(head).filter(|head| rules.is_in_trees(head));
            if old.as_ref() == new {
                continue;
            }
            if let Some(old) = &old {
                batch.delete(BY_TIME, &keys::timed(address, partition, old.fold_time()));
                removed += 1;
            }
            match new.map(encode) {
                Some(value) => {
                    batch.put(BY_SEGMENT, &key, &value);
                    batch.put(BY_TIME, &keys::timed(address, partition, head.fold_time()), &value);
                }
                None => batch.delete(BY_SEGMENT, &key),
            }
            let hash =
                old.iter().chain(new).fold(0, |sum, head| sum ^ tree::hash(address, head, 0));
            toggles.push((key, n_val, address, hash));
        }
        if removed > 0 {
            batch.set_meta(
                "removed",
                &(self.removed.fetch_add(removed, Ordering::Relaxed) + removed),
            );
        }
        batch.commit()?;
        self.commits.fetch_add(u64::from(!toggles.is_empty()), Ordering::Relaxed);
        let mut trees = self.trees.lock();
        for (key, n_val, address, hash) in toggles {
            if trees.unloaded.as_ref().is_none_or(|unloaded| key < *unloaded) {
                trees.toggle(n_val, address, hash);
            }
        }
        Ok(())
    }

    pub fn clear(&self, mut batch: Batch) -> Result<()> {
        batch.delete_range(BY_SEGMENT, &keys::everything());
        batch.delete_range(BY_TIME, &keys::everything());
        batch.commit()?;
        self.removed.fetch_add(u32::MAX.into(), Ordering::Relaxed);
        *self.trees.lock() = Trees { by_n_val: BTreeMap::new(), unloaded: None };
        Ok(())
    }

    /// Loads another page into the trees, and says whether they are complete.
    pub fn load_trees(&self) -> Result<bool> {
        let Some(from) = self.trees.lock().unloaded.clone() else { return Ok(true) };
        let (mut page, mut unloaded) = (Vec::new(), None);
        self.db.scan(&[BY_SEGMENT], &clipped(keys::everything(), &from), |key, value| {
            let (n_val, address) = keys::parse_by_segment(key)?;
            let hash = tree::hash(&address, &decode_head(value)?, 0);
            page.push((n_val, address, hash));
            unloaded = (page.len() == LOAD_PAGE).then(|| keys::after(key));
            Ok(if unloaded.is_some() { Flow::Stop } else { Flow::Continue })
        })?;
        let mut trees = self.trees.lock();
        page.iter().for_each(|(n_val, address, hash)| trees.toggle(*n_val, address, *hash));
        trees.unloaded = unloaded;
        Ok(trees.unloaded.is_none())
    }

    /// Removes a page of the heads that were dropped or excluded, and says where to go on.
    pub fn prune(&self, view: &View, prefix: &[u8], from: &[u8]) -> Result<Option<Vec<u8>>> {
        let (mut unwanted, mut examined, mut next) = (Vec::new(), 0, None);
        self.db.scan(&[BY_TIME], &clipped(keys::starting_with(prefix), from), |key, value| {
            let (bucket_type, bucket, rest) = keys::split_bucket(key)?;
            if !view.catalog.rules(bucket_type, Some(bucket))?.is_in_trees(&decode_head(value)?) {
                let address =
                    Address::new(bucket_type, bucket, keys::key_after(rest, keys::TIME_INFIX)?)?;
                unwanted.push((address, Object::default()));
            }
            examined += 1;
            next = (examined == PRUNE_PAGE).then(|| keys::after(key));
            Ok(if next.is_some() { Flow::Stop } else { Flow::Continue })
        })?;
        self.apply(self.db.batch(), view, unwanted)?;
        Ok(next)
    }

    /// The hash of each branch or, with `segments`, of each segment of each.
    pub fn hashes(&self, n_val: u32, branches: &[u32], segments: bool) -> Result<Vec<u32>> {
        let mut trees = self.trees.lock();
        let tree = trees.by_n_val.entry(n_val).or_insert_with(|| Tree::new(CACHED_SIZE));
        tree.hashes(branches, segments)
    }

    pub fn clocks(&self, request: &ClocksRequest) -> Result<ClocksResponse> {
        let (mut page, mut bytes) = (ClocksResponse::default(), 0);
        for &segment in &request.segments {
            let range = keys::starting_with(&keys::segment_prefix(request.n_val, segment));
            let flow =
                self.db.scan(&[BY_SEGMENT], &clipped(range, &request.from), |key, value| {
                    page.heads
                        .push(Entry::head(&keys::parse_by_segment(key)?.1, &decode_head(value)?));
                    bytes += key.len() + 2 * value.len();
                    if page.heads.len() < request.limit as usize
                        && bytes < kv_core::limits::PAGE_BYTES
                    {
                        return Ok(Flow::Continue);
                    }
                    page.next = Some(keys::after(key).into());
                    Ok(Flow::Stop)
                })?;
            if flow == Flow::Stop {
                break;
            }
        }
        Ok(page)
    }
}
