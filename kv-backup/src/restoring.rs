//! Restores into the running cluster, a few keys at a time.
//!
//! 1. Take the next records of the backup that the filter matches.
//! 2. Leave out what its ledger's purges took, and those of this cluster, ended or not.
//! 3. Read what each key holds now, and write the values that it lacks, unless it has a later one.
//!
//! Invariant: a value is written only by a store that knows of no purge that it was not tested
//! against. A purge that begins later takes it, as it goes by when a value was first written.

use std::collections::BTreeMap;
use std::sync::Arc;

use kv_core::base::quorum::Quorum;
use kv_core::cluster::errand::Findings;
use kv_core::cluster::job::{Counts, JobId, JobSpec, Spot};
use kv_core::cluster::place::{Place, WhichLedger};
use kv_core::cluster::purges::Purges;
use kv_core::cluster::restoring::to_restore;
use kv_core::policy::catalog::Catalog;
use kv_core::policy::scope::Scope;
use kv_core::replication::restoring::{keep_deadlines, puts};
use kv_core::{Address, Reason, Result, Sibling, Stamp, View, ensure};
use kv_replicas::{BATCH_BYTES, HasReplicas};
use kv_repository::{Backup, Listing, Record};
use parking_lot::Mutex;
use proto::internal::outcome::Kind;

use crate::runner::Runner;

/// What a job has read, so that its next errand need not.
struct Source {
    backup: Backup,
    purges: Purges,
    rewound_to: Option<Stamp>,
    /// The backup's, set back with its records.
    catalog: Catalog,
    listing: Option<(usize, Listing)>,
    span: Option<((usize, usize), Vec<Record>)>,
}

type Shared = Arc<tokio::sync::Mutex<Option<Source>>>;

#[derive(Clone, Default)]
pub struct Restores(Arc<Mutex<BTreeMap<JobId, Shared>>>);

/// Where a key's values are to go.
type Wanted = (Address, Vec<Sibling>);

impl Restores {
    fn of(&self, runner: &Runner, id: JobId) -> Shared {
        let forget_later = || {
            let (all, node) = (self.clone(), runner.node.clone());
            runner.node.spawn(async move {
                node.view_where(|view| {
                    view.jobs.get(&id).is_none_or(|job| !job.state.needs_sweeper())
                })
                .await;
                all.0.lock().remove(&id);
            });
            Shared::default()
        };
        self.0.lock().entry(id).or_insert_with(forget_later).clone()
    }

    pub async fn go_on(
        &self,
        runner: &Runner,
        id: JobId,
        mut at: Spot,
        keys: usize,
    ) -> Result<Findings> {
        let (spec, shared) = (&runner.job(id)?.spec, self.of(runner, id));
        let from = spec.from.as_ref().unwrap_or(&spec.filter.scope);
        let mut source = shared.lock().await;
        let source = match &mut *source {
            Some(source) => source,
            unopened => unopened.insert(runner.open(&spec.place()?, &spec.ledger, from).await?),
        };
        if !source.seek(from, &mut at).await? {
            return Ok(Findings::default());
        }
        let (view, now) = runner.node.serving()?;
        view.catalog.existing(&spec.filter.scope.bucket_type)?;
        view.check_writable(&spec.filter.scope.bucket_type)?;
        let own_purges = runner.node.purges(&view).await?;
        kv_cluster::planted!("restored-as-new", let own_purges = Arc::<Purges>::default());
        let (mut counts, mut wanted, mut bytes) = (Counts::default(), Vec::new(), 0);
        for record in source.span.iter().flat_map(|(_, records)| records).skip(at.record) {
            if wanted.len() >= keys || bytes >= BATCH_BYTES {
                break;
            }
            (at.record, counts.examined) = (at.record + 1, counts.examined + 1);
            let taken =
                source.select(record, (spec, from), &own_purges, (&view, now), &mut counts)?;
            bytes +=
                taken.iter().flat_map(|(_, values)| values).map(Sibling::body_bytes).sum::<usize>();
            wanted.extend(taken);
        }
        counts += runner.write(&view, now, wanted).await?;
        Ok(Findings { counts, next: Some(at), ..Findings::default() })
    }
}

impl Source {
    /// Moves on to a record that may be in the scope, and has its span at hand; unless there is none.
    async fn seek(&mut self, scope: &Scope, at: &mut Spot) -> Result<bool> {
        let n_val = self.backup.manifest.catalog.existing(&scope.bucket_type)?.n_val();
        while let Some(part) = self.backup.contents()?.parts.get(at.part) {
            if part.n_val == n_val && self.listing.as_ref().is_none_or(|(of, _)| *of != at.part) {
                self.listing = Some((at.part, self.backup.listing(part).await?));
            }
            let listing = self.listing.as_ref().filter(|(of, _)| *of == at.part);
            let Some(span) = listing.and_then(|(_, listing)| listing.spans.get(at.span)) else {
                *at = Spot { part: at.part + 1, ..Spot::default() };
                continue;
            };
            if span.may_have(&scope.prefix()) {
                if self.span.as_ref().is_none_or(|(of, _)| *of != (at.part, at.span)) {
                    self.span = Some(((at.part, at.span), self.backup.records(span).await?));
                }
                if self.span.as_ref().is_some_and(|(_, records)| at.record < records.len()) {
                    return Ok(true);
                }
            }
            *at = Spot { span: at.span + 1, record: 0, ..*at };
        }
        Ok(false)
    }

    /// Steps 1 and 2.
    fn select(
        &self,
        record: &Record,
        (spec, from): (&JobSpec, &Scope),
        own_purges: &Purges,
        (view, now): (&View, Stamp),
        counts: &mut Counts,
    ) -> Result<Option<Wanted>> {
        if !record.address.as_bytes().starts_with(&from.prefix()) {
            return Ok(None);
        }
        let ((address, stored), filter, manifest) =
            (record.decode()?, &spec.filter, &self.backup.manifest);
        let Some(object) = to_restore(stored, &address, manifest, self.rewound_to)? else {
            return Ok(None);
        };
        let rules = self.catalog.rules_at(&address)?;
        let mut values = Vec::from_iter(rules.visible(&object, now).cloned());
        let entries =
            values.iter().map(|it| Ok(it.content()?.indexes)).collect::<Result<Vec<_>>>()?;
        if values.is_empty()
            || !filter.has_key(address.key())
            || !filter.times().contains(&object.fold_time())
            || !filter.has_segment_of(&address)
            || !filter.has_any_of(entries.iter().flatten())
        {
            return Ok(None);
        }
        let bucket = filter.scope.bucket.as_deref().unwrap_or(address.bucket());
        let (to, before) =
            (Address::new(&filter.scope.bucket_type, bucket, address.key())?, values.len());
        for (purges, at) in [(&self.purges, &address), (own_purges, &address), (own_purges, &to)] {
            let taken = purges.takers(at, &object, rules, manifest.began.min(now))?;
            values
                .retain(|it| !it.pins.awaits_purge && taken.iter().all(|(dot, _)| *dot != it.dot));
        }
        if to != address {
            keep_deadlines(&mut values, rules, view.catalog.rules_at(&to)?);
        }
        counts.matched += 1;
        counts.purged += u64::from(values.len() < before);
        Ok((!values.is_empty()).then_some((to, values)))
    }
}

impl Runner {
    async fn open(&self, source: &Place, ledger: &WhichLedger, scope: &Scope) -> Result<Source> {
        let backup = Backup::open(&*self.storage, source).await?;
        backup.contents()?;
        ensure!(
            backup.manifest.catalog.existing(&scope.bucket_type).is_ok(),
            UnknownType,
            "{} has no bucket type {:?}",
            backup.folder.place,
            scope.bucket_type
        );
        let (purges, manifest) = (backup.purges(&*self.storage, ledger).await?, &backup.manifest);
        let rewinds = purges.iter().map(|it| (&*it.cluster, it.rewound));
        let rewound_to =
            manifest.rewound_to(rewinds.chain([(self.cluster(), self.node.view().rewound())]));
        let (purges, catalog) = (manifest.purges_since(&purges), manifest.catalog_at(rewound_to));
        Ok(Source { backup, purges, rewound_to, catalog, listing: None, span: None })
    }

    pub async fn try_source(
        &self,
        source: &Place,
        ledger: &WhichLedger,
        scope: &Scope,
    ) -> Result<Findings> {
        let place = self.open(source, ledger, scope).await?.backup.folder.place;
        Ok(Findings { places: [place].into(), ..Findings::default() })
    }

    /// Step 3.
    async fn write(&self, view: &View, now: Stamp, wanted: Vec<Wanted>) -> Result<Counts> {
        let addresses = Vec::from_iter(wanted.iter().map(|(address, _)| address.clone()));
        let heads = self.node.replicas().copies(view, &addresses, true).await?;
        let (mut keys, mut writes) = (Vec::new(), Vec::new());
        for (key, ((address, values), copies)) in wanted.iter().zip(heads).enumerate() {
            let majority = Quorum::Majority.of(view.primaries(address)?.len());
            ensure!(
                copies.len() >= majority,
                QuorumNotMet,
                "too few primaries are up to tell whether a key has a later value"
            );
            let (heads, rules) = (
                Vec::from_iter(copies.into_iter().map(|(_, it)| it)),
                view.catalog.rules_at(address)?,
            );
            for put in puts(values, (&heads, majority), rules, now, view.times.last_purge) {
                keys.push(key);
                writes.push((address.clone(), put));
            }
        }
        // Whether each was changed, and whether it is held.
        let mut fates = vec![(false, false); wanted.len()];
        for (key, outcome) in
            keys.into_iter().zip(self.node.replicas().put_all(view, &writes).await?)
        {
            match outcome {
                Err(error) if error.reason == Reason::Held => fates[key].1 = true,
                outcome => fates[key].0 |= outcome? == Kind::Changed,
            }
        }
        let count = |fate| fates.iter().filter(|it| **it == fate).count() as u64;
        let (held, skipped) = (count((false, true)), count((false, false)));
        Ok(Counts {
            changed: fates.len() as u64 - held - skipped,
            skipped,
            held,
            ..Counts::default()
        })
    }
}
