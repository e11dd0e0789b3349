//! Brings disk space back. RocksDB compacts only when it is written to, so the janitor compacts
//! each bucket in which enough has expired or been erased, reaped or dropped, the hints that have
//! been handed over, and the trimmed log.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kv_cluster::{Tidying, Worker};
use kv_core::layout::keys::{self, KeyRange};
use kv_core::layout::watches;
use kv_core::policy::garbage::{
    AFTER_A_CUT, Ledger, is_spread_stalled, is_worth_bridging, is_worth_compacting,
};
use kv_core::{Result, View};
use kv_store::Thoroughness::{EveryFile, Usual};
use kv_store::{Batch, Command};

use crate::handle::Handle;
use crate::schema::{DATA, HINTS, LOG, OBJECTS, WATCHES, rules_of};
use crate::shedding::{IsDue, Shed};
use crate::state::State;
use crate::store::Store;

pub struct Janitor {
    handle: Handle,
    tidying: Tidying,
}

impl Janitor {
    pub fn new(handle: Handle) -> Self {
        Self { handle, tidying: Tidying::default() }
    }
}

impl Worker for Janitor {
    const NAME: &'static str = "janitor";

    async fn step(&mut self) -> Result<Duration> {
        let commits = self.handle.store.commits.load(Ordering::Relaxed);
        // Clients gain nothing from a rest while their values are refused.
        let commits = if self.handle.store.is_disk_low() { 0 } else { commits };
        self.tidying.if_rested(commits, |is_busy| self.handle.tidy(is_busy)).await?;
        Ok(Tidying::TICK)
    }
}

/// A bucket that has garbage, with its ledger as it stood.
struct Littered {
    prefix: Vec<u8>,
    bytes: u64,
    ledger: Ledger,
}

impl Littered {
    fn range(&self) -> KeyRange {
        keys::starting_with(&self.prefix)
    }

    fn follows_a_cut(&self) -> bool {
        self.bytes == AFTER_A_CUT
    }
}

/// Buckets that share files, and so are compacted at once.
struct Stretch {
    range: KeyRange,
    buckets: Vec<Littered>,
}

struct Garbage {
    buckets: Vec<Littered>,
    in_the_log: bool,
    among_the_hints: bool,
    /// On a low disk: each bucket's prefix, and the share of it that is kept for an undo.
    kept: Vec<(Vec<u8>, f64)>,
}

struct FindGarbage {
    view: Arc<View>,
    is_busy: bool,
}

impl Command<State> for FindGarbage {
    type Reply = Garbage;

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<Garbage> {
        state.ledgers.split_off_special_buckets(&self.view);
        let (mut buckets, is_disk_low) = (Vec::new(), state.store.is_disk_low());
        let mut kept = Vec::new();
        for (prefix, ledger) in state.ledgers.iter_mut() {
            let (rules, agreed) = (rules_of(&self.view, prefix)?, self.view.agreed());
            let share = is_disk_low.then(|| ledger.kept_share(rules, agreed.time));
            kept.extend(share.filter(|share| *share > 0.0).map(|share| (prefix.clone(), share)));
            let bytes = ledger.garbage_bytes(rules, agreed);
            let bytes = if is_disk_low { bytes.max(ledger.superseded_bytes()) } else { bytes };
            ledger.begin_scan();
            buckets.extend((bytes > 0).then(|| Littered {
                prefix: prefix.clone(),
                bytes,
                ledger: ledger.clone(),
            }));
        }
        // Under load the log's own writes bring its compactions about.
        let in_the_log = !self.is_busy && std::mem::take(&mut state.log.trimmed) > 0;
        Ok(Garbage {
            buckets,
            kept,
            in_the_log,
            among_the_hints: std::mem::take(&mut state.has_handed_over),
        })
    }
}

struct SettleLedger {
    view: Arc<View>,
    compacted: Littered,
    /// The store's count of commits, if the bucket was then found to be empty.
    empty_at: Option<u64>,
    /// If its records were looked through.
    scan: Option<Shed>,
}

impl Command<State> for SettleLedger {
    type Reply = ();

    fn apply(self, State { store, ledgers, .. }: &mut State, batch: &mut Batch) -> Result<()> {
        let Littered { prefix, ledger: before, .. } = &self.compacted;
        let is_split_off = ledgers.has(&keys::name_prefix(keys::split_name(prefix)?.0));
        let ledger = ledgers.edit(prefix);
        let is_untouched = ledger == before;
        ledger.compacted(before, rules_of(&self.view, prefix)?, self.view.agreed());
        self.scan.iter().for_each(|scan| ledger.end_scan(scan.oldest_rival));
        let is_still_empty =
            |commits| is_untouched || store.commits.load(Ordering::Relaxed) == commits;
        if !is_split_off && self.empty_at.is_some_and(is_still_empty) {
            ledgers.remove(prefix);
            // Index entries may have outlived the last record.
            DATA.iter().for_each(|family| batch.suspect(family, prefix));
        }
        Ok(())
    }
}

impl Handle {
    async fn tidy(&self, is_busy: bool) -> Result<()> {
        let view = self.store.serving_view()?;
        // Hints have no ledger, so they are looked through.
        let has_shed = is_spread_stalled(view.agreed()) && self.shed_hints(&view).await?.has_shed;
        let mut garbage = self.owner.ask(FindGarbage { view: view.clone(), is_busy }).await?;
        let due = self.chore(move |store| {
            let kept = garbage.kept.iter().map(|(prefix, share)| {
                (store.data_bytes(&keys::starting_with(prefix)) as f64 * share) as u64
            });
            store.kept_bytes.store(kept.sum(), Ordering::Relaxed);
            garbage.buckets.retain(|bucket| {
                is_worth_compacting(
                    bucket.bytes,
                    store.data_bytes(&bucket.range()),
                    store.is_disk_low(),
                )
            });
            let has_dead_hints = has_shed || garbage.among_the_hints;
            if has_dead_hints || garbage.in_the_log || !garbage.buckets.is_empty() {
                store.db.flush()?;
                store.db.compact(LOG, &keys::everything(), Usual)?;
            }
            if has_dead_hints {
                store.db.compact(HINTS, &keys::everything(), Usual)?;
            }
            Ok(store.stretches(garbage.buckets))
        });
        for Stretch { range, buckets } in due.await? {
            // A compaction that began before a cut still writes what the cut covers.
            let follows_a_cut = buckets.iter().any(Littered::follows_a_cut);
            let thoroughness = if follows_a_cut { EveryFile } else { Usual };
            let compaction = self.chore(move |store| {
                DATA.iter()
                    .try_for_each(|family| store.db.compact(family, &range, thoroughness))?;
                store.node.view().catalog.feeds.values().try_for_each(|feed| {
                    let [start, end] =
                        [&range.start, &range.end].map(|it| watches::watch(feed.id, it));
                    store.db.compact(WATCHES, &(start..end), Usual)
                })
            });
            self.store.rewrites.by_the_janitor(compaction).await?;
            for bucket in buckets {
                self.settle(&view, bucket).await?;
                self.store.node.metrics.janitor_compactions.inc();
            }
        }
        self.read(Store::renew_ration).await
    }

    /// What is left to do for a bucket that has been compacted.
    async fn settle(&self, view: &Arc<View>, bucket: Littered) -> Result<()> {
        let range = bucket.range();
        let mut scan = None;
        if bucket.follows_a_cut() || is_spread_stalled(view.agreed()) {
            // Once a store knows a cut, each write sheds what it covers. Older records must
            // follow, or their trees would differ from a peer's for good.
            let is_due: IsDue = |rules, head, view| {
                rules.outlives_a_cut_sibling(head)
                    || (is_spread_stalled(view.agreed())
                        && rules.outlives_its_values(head, view.agreed()))
            };
            scan = Some(self.shed(view, OBJECTS, range.clone(), is_due).await?);
        }
        if scan.as_ref().is_some_and(|scan| !scan.is_complete) {
            return Ok(());
        }
        let commits = self.store.commits.load(Ordering::Relaxed);
        let first = self.read(move |store| store.db.first_key(OBJECTS, &range)).await?;
        let empty_at = first.is_none().then_some(commits);
        self.owner.ask(SettleLedger { view: view.clone(), compacted: bucket, empty_at, scan }).await
    }
}

impl Store {
    fn data_bytes(&self, range: &KeyRange) -> u64 {
        DATA.iter().map(|family| self.db.bytes_in(family, range)).sum()
    }

    /// Takes buckets in order. A type's shared ledger spans those of its buckets.
    fn stretches(&self, buckets: Vec<Littered>) -> Vec<Stretch> {
        let mut stretches = Vec::<Stretch>::new();
        for bucket in buckets {
            let range = bucket.range();
            let is_near = |last: &&mut Stretch| {
                let gap = last.range.end.clone()..range.start.clone();
                gap.is_empty() || is_worth_bridging(self.data_bytes(&gap))
            };
            match stretches.last_mut().filter(is_near) {
                Some(last) => {
                    last.range.end = range.end.max(std::mem::take(&mut last.range.end));
                    last.buckets.push(bucket);
                }
                None => stretches.push(Stretch { range, buckets: vec![bucket] }),
            }
        }
        stretches
    }
}
