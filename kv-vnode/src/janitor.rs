//! Brings disk space back. RocksDB compacts only when it is written to, so the janitor compacts
//! each bucket in which enough has expired or been erased, reaped or dropped, and the trimmed log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kv_core::encoding::decode_head;
use kv_core::filter::Scope;
use kv_core::garbage::{AFTER_A_CUT, Ledger, is_spread_stalled, is_worth_compacting};
use kv_core::keys::{self, KeyRange};
use kv_core::{Object, Reason, Result, Rules, View};
use kv_rpc::Worker;
use kv_store::fold::clipped;
use kv_store::{Db, Family, Flow, Pace, on_disk};
use proto::internal::write::Action;
use proto::internal::{Origin, Write, WriteRequest};

use crate::schema::{EXPIRING, HINTS, INDEX, LOG, MAIN, OBJECTS, TOMBSTONES};
use crate::store::Store;

const DATA: &[Family] = &[MAIN, EXPIRING, INDEX, TOMBSTONES];
const SHED_PAGE: usize = 512;
/// Hints have no ledger, so they are looked through, though never for much of the time.
const HINTS_REST: Duration = Duration::from_secs(30);
const HINTS_REST_FACTOR: u32 = 20;

pub struct Janitor {
    store: Arc<Store>,
    pace: Pace,
    hints_due: Instant,
}

impl Janitor {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, pace: Pace::default(), hints_due: Instant::now() }
    }
}

impl Worker for Janitor {
    const NAME: &'static str = "janitor";

    async fn step(&mut self) -> Result<Duration> {
        let (store, began) = (self.store.clone(), Instant::now());
        if began >= self.hints_due && is_spread_stalled(store.node.view().agreed()) {
            on_disk(move || store.tidy_hints()).await?;
            self.hints_due = began + HINTS_REST.max(began.elapsed() * HINTS_REST_FACTOR);
        }
        let (store, mut pace) = (self.store.clone(), self.pace);
        let ran = on_disk(move || {
            let commits = store.writer.lock().commits;
            let tidied = pace.run(commits, |is_idle| store.tidy(is_idle));
            Ok((pace, tidied))
        });
        let tidied;
        (self.pace, tidied) = ran.await?;
        tidied.map(|()| Pace::TICK)
    }
}

fn rules_of<'a>(view: &'a View, prefix: &[u8]) -> Result<&'a Rules> {
    let (bucket_type, rest) = keys::split_name(prefix)?;
    let bucket = (!rest.is_empty()).then(|| keys::split_name(rest)).transpose()?;
    Ok(view.catalog.rules(bucket_type, bucket.map(|(bucket, _)| bucket))?)
}

impl Store {
    /// The buckets that have garbage, each with how much, and its ledger as it stands.
    fn garbage(&self, view: &View) -> Result<Vec<(Vec<u8>, u64, Ledger)>> {
        let ledgers = &mut self.writer.lock().ledgers;
        ledgers.split_off_special_buckets(view);
        let mut found = Vec::new();
        for (prefix, ledger) in ledgers.iter() {
            let bytes = ledger.garbage_bytes(rules_of(view, prefix)?, view.agreed());
            found.extend((bytes > 0).then(|| (prefix.clone(), bytes, ledger.clone())));
        }
        Ok(found)
    }

    fn tidy_hints(&self) -> Result<()> {
        let view = self.serving_view()?;
        let is_due = |rules: &Rules, hint: &Object| {
            hint.siblings
                .iter()
                .any(|sibling| rules.expiry.is_gone(sibling.stamps, view.times.agreed))
        };
        if self.shed(&view, &[HINTS], &keys::everything(), is_due)? {
            let _turn = self.compacting.lock();
            self.db.flush()?;
            self.db.compact(HINTS, &keys::everything())?;
        }
        Ok(())
    }

    fn tidy(&self, is_idle: bool) -> Result<()> {
        let view = self.serving_view()?;
        let mut due = self.garbage(&view)?;
        due.retain(|(prefix, garbage, _)| {
            let range = keys::starting_with(prefix);
            is_worth_compacting(
                *garbage,
                DATA.iter().map(|family| self.db.bytes_in(family, &range)).sum(),
            )
        });
        // Under load the log's own writes bring its compactions about.
        let trimmed = if is_idle { std::mem::take(&mut self.writer.lock().log.trimmed) } else { 0 };
        if due.is_empty() && trimmed == 0 {
            return Ok(());
        }
        let _turn = self.compacting.lock();
        self.db.flush()?;
        self.db.compact(LOG, &keys::everything())?;
        for (prefix, garbage, before) in due {
            let range = keys::starting_with(&prefix);
            // A compaction that began before a cut still writes what the cut covers.
            let compact = if garbage == AFTER_A_CUT { Db::rewrite } else { Db::compact };
            DATA.iter().try_for_each(|family| compact(&self.db, family, &range))?;
            let is_stalled = is_spread_stalled(view.agreed());
            if garbage == AFTER_A_CUT || is_stalled {
                // Once a store knows a cut, each write sheds what it covers. Older records must
                // follow, or their trees would differ from a peer's for good.
                self.shed(&view, OBJECTS, &range, |rules, head| {
                    rules.outlives_a_cut_sibling(head)
                        || (is_stalled && rules.outlives_its_values(head, view.agreed()))
                })?;
            }
            self.settle_ledger(&view, &prefix, &before)?;
            self.node.metrics.janitor_compactions.inc();
        }
        Ok(())
    }

    /// Takes the dead values out of records that compaction must keep. Says whether there were any.
    fn shed(
        &self,
        view: &View,
        families: &[Family],
        range: &KeyRange,
        is_due: impl Fn(&Rules, &Object) -> bool,
    ) -> Result<bool> {
        let (mut next, mut has_shed) = (Some(range.start.clone()), false);
        while let Some(from) = next.take() {
            let mut writes = Vec::new();
            self.db.scan(families, &clipped(range.clone(), &from), |key, value| {
                let (hint_for, address) = match families {
                    [HINTS] => {
                        keys::parse_hint(key).map(|(member, at)| (Some(member.to_owned()), at))?
                    }
                    _ => (None, keys::parse_object(key)?),
                };
                if is_due(view.catalog.rules_at(&address)?, &decode_head(value)?) {
                    writes.push(Write { hint_for, ..Write::new(&address, Action::Expire(true)) });
                }
                next = (writes.len() == SHED_PAGE).then(|| keys::after(key));
                Ok(if next.is_some() { Flow::Stop } else { Flow::Continue })
            })?;
            if writes.is_empty() {
                break;
            }
            has_shed = true;
            let request = WriteRequest { writes, origin: Origin::Job.into(), ..Default::default() };
            for outcome in self.write(&request)?.outcomes {
                match outcome.into_result() {
                    // What has moved is about to be removed here.
                    Err(error) if error.reason != Reason::Moved => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(has_shed)
    }

    fn settle_ledger(&self, view: &View, prefix: &[u8], before: &Ledger) -> Result<()> {
        let rules = rules_of(view, prefix)?;
        let commits = self.writer.lock().commits;
        let is_empty = self.db.first_key(OBJECTS, &keys::starting_with(prefix))?.is_none();
        let mut writer = self.writer.lock();
        let is_split_off = writer.ledgers.has(&keys::name_prefix(keys::split_name(prefix)?.0));
        let ledger = writer.ledgers.edit(prefix);
        let is_untouched = ledger == before;
        ledger.compacted(before, rules, view.agreed());
        if is_empty && !is_split_off && (is_untouched || writer.commits == commits) {
            writer.ledgers.remove(prefix);
        }
        Ok(())
    }

    /// Returns when no file holds a value that was erased from the scope before the call.
    pub fn scrub(&self, scope: Option<Scope>) -> Result<()> {
        let range =
            scope.map_or_else(keys::everything, |scope| keys::starting_with(&scope.prefix()));
        let mut ranges: Vec<(Family, KeyRange)> =
            DATA.iter().map(|&family| (family, range.clone())).collect();
        ranges.push((HINTS, keys::everything()));
        let _turn = self.compacting.lock();
        self.db.scrub(&ranges)
    }
}
