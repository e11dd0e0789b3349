//! Keeps the AAE store equal to its vnode's heads.
//!
//! 1. Read a page of the change log, and store it together with its position.
//! 2. After a gap in the log, and on a schedule, clear the store and scan the vnode. The schedule
//!    finds what the vnode has lost without knowing.
//! 3. When a bucket is newly included, scan it; when dropped or excluded, prune it.
//!
//! Scans and the log take turns, so whichever is applied later was read later.
//! Invariant: with no chore left, the store holds the vnode's heads as of the stored position.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Worker;
use kv_core::base::stamp::micros;
use kv_core::policy::bucket_type::BucketType;
use kv_core::policy::catalog::Catalog;
use kv_core::policy::scope::Scope;
use kv_core::{Result, Stamp, View};
use kv_replicas::HasReplicas;
use kv_store::{Batch, Command};
use proto::internal::{Entry, ExportRequest, LogPosition, ReadLogRequest, ReadLogResponse};
use serde::{Deserialize, Serialize};

use crate::aae::{Aae, Standing};
use crate::heads::{self, Heads, LoadTrees};

const LONG_POLL_MILLIS: u32 = 2000;
/// Lets changes gather, so that they are applied in fewer and larger batches.
const GATHER: Duration = Duration::from_millis(100);
/// A large catalog is not stored whole for each bucket that changes.
const UNSTORED_CHANGES_MAX: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Chore {
    Scan,
    Prune,
}

/// Stored with every batch, so that a restart goes on where it stopped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Saved {
    position: Option<(u64, u64)>,
    /// Each with the prefix that it is about, and where it goes on.
    chores: VecDeque<(Chore, Vec<u8>, Vec<u8>)>,
    built_at: Stamp,
}

/// Stores heads, with the place that they bring the follower to.
struct Advance {
    view: Arc<View>,
    heads: Vec<Entry>,
    saved: Saved,
}

impl Command<Heads> for Advance {
    type Reply = ();

    fn bytes(&self) -> usize {
        self.heads.iter().map(|entry| entry.address.len() + entry.object.len()).sum()
    }

    fn apply(self, store: &mut Heads, batch: &mut Batch) -> Result<()> {
        let heads = self.heads.iter().map(Entry::to_head).collect::<Result<_>>()?;
        store.store(batch, &self.view, heads)?;
        batch.set_meta("follower", &self.saved);
        Ok(())
    }
}

/// Each scope whose exclusion has changed since the catalog was stored, with what it became.
type Exclusions = Vec<(Scope, bool)>;

/// Stores the rules to follow from now on, with the chores that they bring.
struct AdoptRules(Option<(u64, Catalog)>, Exclusions, Saved);

impl Command<Heads> for AdoptRules {
    type Reply = ();

    fn apply(self, _: &mut Heads, batch: &mut Batch) -> Result<()> {
        self.0.iter().for_each(|catalog| batch.set_meta("catalog", catalog));
        batch.set_meta("exclusions", &self.1);
        batch.set_meta("follower", &self.2);
        Ok(())
    }
}

struct StartOver(Saved);

impl Command<Heads> for StartOver {
    type Reply = ();

    fn apply(self, heads: &mut Heads, batch: &mut Batch) -> Result<()> {
        heads.clear(batch)?;
        batch.set_meta("follower", &self.0);
        Ok(())
    }
}

pub struct Follower {
    aae: Arc<Aae>,
    saved: Saved,
    /// The rules that the store follows, and their version.
    catalog: Option<(u64, Catalog)>,
    /// How often those have changed since they were stored.
    unstored_changes: usize,
    exclusions: Exclusions,
    trees_loaded: bool,
    scans: u64,
}

impl Worker for Follower {
    const NAME: &'static str = "aae follower";

    async fn step(&mut self) -> Result<Duration> {
        let aae = self.aae.clone();
        aae.node.until_serving().await;
        let page = self.read_log().await?;
        let view = aae.node.view_from(page.as_ref().map_or(0, |page| page.catalog_version)).await?;
        self.follow_catalog(&view).await?;
        let mut is_behind = true;
        if let Some(page) = page {
            is_behind = page.next != page.end;
            if page.gap || self.rebuild_is_due(&view) {
                self.begin_rebuild(page.end).await?;
            } else {
                let position = page.next.map(|next| (next.epoch, next.sequence));
                self.store(&view, page.heads, Saved { position, ..self.saved.clone() }).await?;
            }
        }
        self.do_chore(&view).await?;
        if !self.trees_loaded {
            self.trees_loaded = aae.owner.ask(LoadTrees).await?;
        }
        self.publish();
        if !is_behind && self.is_at_rest() {
            tokio::time::timeout(GATHER, aae.hurry.notified()).await.ok();
        }
        Ok(Duration::ZERO)
    }
}

impl Follower {
    pub fn open(aae: Arc<Aae>) -> Result<Self> {
        let db = &aae.db;
        let (saved, catalog) = (db.meta("follower")?.unwrap_or_default(), db.meta("catalog")?);
        let exclusions = db.meta("exclusions")?.unwrap_or_default();
        Ok(Self {
            aae,
            saved,
            catalog,
            unstored_changes: 0,
            exclusions,
            trees_loaded: false,
            scans: 0,
        })
    }

    fn is_at_rest(&self) -> bool {
        self.saved.chores.is_empty() && self.trees_loaded
    }

    fn catalog_version(&self) -> Option<u64> {
        self.catalog.as_ref().map(|(version, _)| *version)
    }

    fn publish(&self) {
        let (epoch, sequence) = self.saved.position.unwrap_or_default();
        self.aae.standing.send_replace(Standing {
            position: LogPosition { epoch, sequence },
            catalog_version: self.catalog_version().unwrap_or_default(),
            has_all_heads: self.saved.chores.iter().all(|(chore, ..)| *chore != Chore::Scan),
            has_exact_trees: self.is_at_rest(),
            scans: self.scans,
        });
    }

    /// The next page, unless the catalog changes first.
    async fn read_log(&self) -> Result<Option<ReadLogResponse>> {
        let node = &self.aae.node;
        let request = ReadLogRequest {
            from: self.saved.position.map(|(epoch, sequence)| LogPosition { epoch, sequence }),

            wait_millis: if self.is_at_rest() { LONG_POLL_MILLIS } else { 0 },
        };
        let read = node.replicas().vnode(&self.aae.settings.vnode, |mut vnode| async move {
            vnode.read_log(request).await
        });
        let followed = self.catalog_version();
        tokio::select! {
            page = read => page.map(Some),
            _ = node.view_where(|view| Some(view.catalog.changed_at) != followed) => Ok(None),
        }
    }

    async fn store(&mut self, view: &Arc<View>, heads: Vec<Entry>, saved: Saved) -> Result<()> {
        if heads.is_empty()
            && saved.position == self.saved.position
            && saved.chores == self.saved.chores
        {
            return Ok(());
        }
        self.aae.owner.ask(Advance { view: view.clone(), heads, saved: saved.clone() }).await?;
        self.saved = saved;
        Ok(())
    }

    async fn follow_catalog(&mut self, view: &View) -> Result<()> {
        if self.catalog_version() == Some(view.catalog.changed_at) {
            return Ok(());
        }
        let (mut saved, mut exclusions) = (self.saved.clone(), self.exclusions.clone());
        // A head is filed under its type's `n_val`, which a new type of that name need not have.
        let has_another_n_val = |(name, old): (&str, &BucketType)| {
            view.catalog.bucket_type(name).is_ok_and(|new| new.n_val() != old.n_val())
        };
        let must_rebuild = self.catalog.iter().any(|(_, old)| old.types().any(has_another_n_val));
        if must_rebuild {
            let position = saved.position.map(|(epoch, sequence)| LogPosition { epoch, sequence });
            self.begin_rebuild(position).await?;
            saved = self.saved.clone();
        }
        // Each scope, whether it was excluded, and whether it has been dropped.
        let differences = self.catalog.iter().flat_map(|(_, old)| old.differences(&view.catalog));
        let mut changes = Vec::from_iter(differences.map(|(scope, old, new)| {
            let was_dropped = old.expiry.cuts.dropped_before() != new.expiry.cuts.dropped_before();
            (scope, old.props.aae_tree_exclude, was_dropped)
        }));
        // The stored rules that a start goes by can be older than what the store has followed.
        let is_start = self.unstored_changes == 0;
        changes.extend(
            exclusions.extract_if(.., |_| is_start).map(|(scope, was)| (scope, was, false)),
        );
        for (scope, was_excluded, was_dropped) in changes {
            let is_excluded = view.catalog.rules_in(&scope)?.props.aae_tree_exclude;
            if was_excluded && !is_excluded {
                saved.chores.push_back((Chore::Scan, scope.prefix(), Vec::new()));
                self.scans += 1;
            } else if !was_excluded && (is_excluded || was_dropped) {
                saved.chores.push_back((Chore::Prune, scope.prefix(), Vec::new()));
            }
            exclusions.extend((was_excluded != is_excluded).then_some((scope, is_excluded)));
        }
        let knows_each_type = |(_, old): &(_, Catalog)| old.types.len() == view.catalog.types.len();
        let must_store = must_rebuild
            || self.unstored_changes.max(exclusions.len()) >= UNSTORED_CHANGES_MAX
            || !self.catalog.as_ref().is_some_and(knows_each_type);
        exclusions.retain(|_| !must_store);
        let catalog = (view.catalog.changed_at, Catalog::clone(&view.catalog));
        let stored = must_store.then(|| (catalog.0, catalog.1.without_holds()));
        self.aae.owner.ask(AdoptRules(stored, exclusions.clone(), saved.clone())).await?;
        self.unstored_changes = if must_store { 0 } else { self.unstored_changes + 1 };
        (self.saved, self.catalog, self.exclusions) = (saved, Some(catalog), exclusions);
        self.publish();
        Ok(())
    }

    /// Each node has its own slot in the interval, so that no two rebuild at once.
    fn rebuild_is_due(&self, view: &View) -> bool {
        let (settings, nodes) = (&self.aae.settings, Vec::from_iter(view.topology.storage_nodes()));
        let Some(rank) = nodes.iter().position(|name| **name == settings.vnode) else {
            return false;
        };
        let interval = micros(settings.rebuild_interval).max(1);
        let slot = |time: Stamp| {
            time.0.saturating_sub(interval / nodes.len() as i64 * rank as i64) / interval
        };
        let rested = self.saved.built_at.plus(settings.rebuild_interval / 2);
        self.is_at_rest() && slot(self.aae.node.clock.unchecked()) > slot(rested)
    }

    async fn begin_rebuild(&mut self, log_end: Option<LogPosition>) -> Result<()> {
        let saved = Saved {
            position: log_end.map(|end| (end.epoch, end.sequence)),
            chores: [(Chore::Scan, Vec::new(), Vec::new())].into(),
            built_at: self.aae.node.clock.now()?,
        };
        tracing::info!("rebuilding the AAE store");
        self.scans += 1;
        let scans = self.scans;
        self.aae
            .standing
            .send_modify(|standing| *standing = Standing { scans, ..Standing::default() });
        self.aae.owner.ask(StartOver(saved.clone())).await?;
        self.saved = saved;
        Ok(())
    }

    async fn do_chore(&mut self, view: &Arc<View>) -> Result<()> {
        let mut saved = self.saved.clone();
        let Some((chore, prefix, from)) = saved.chores.pop_front() else { return Ok(()) };
        let (heads, next) = match chore {
            Chore::Scan => {
                let (prefix, from) = (prefix.clone().into(), from.into());
                let request =
                    ExportRequest { prefix, from, for_trees: true, ..ExportRequest::default() };
                let (node, store) = (&self.aae.node, &self.aae.settings.vnode);
                let page = node
                    .replicas()
                    .vnode(store, |mut vnode| async move { vnode.export(request).await })
                    .await?;
                (page.entries, page.next.map(Vec::from))
            }
            Chore::Prune => {
                let (view, prefix) = (view.clone(), prefix.clone());
                self.aae.owner.read(move |db| heads::unwanted(db, &view, &prefix, &from)).await?
            }
        };
        let ends_rebuild = next.is_none() && prefix.is_empty();
        if let Some(next) = next {
            saved.chores.push_front((chore, prefix, next));
        }
        self.store(view, heads, saved).await?;
        self.aae.node.metrics.aae_rebuilds.inc_by(ends_rebuild.into());
        Ok(())
    }
}
