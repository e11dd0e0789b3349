//! Step 3 of [`kv_core::replication::departures`]: reads the keys of the watches that were offered.
//!
//! Invariant: a store's word counts only if it has fsynced since, with no restart in between.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use kv_cluster::Node;
use kv_core::base::pace::until_next_judging;
use kv_core::cluster::feeds::Event;
use kv_core::cluster::job::{Job, JobQuery, Task};
use kv_core::layout::watches;
use kv_core::policy::feeds::FeedId;
use kv_core::records::encoding::{decode, digest};
use kv_core::replication::departures::{Author, Cause, EventId, Evidence, Fate, Watch, event_id};
use kv_core::{Address, Name, Object, Result, Stamp, View, ensure};
use kv_replicas::{HasReplicas, by_holder};
use proto::internal::offer_response::Offer;
use proto::internal::strike_request::{Doubt, Release};
use proto::internal::{Read, StrikeRequest};

/// A drop is dated no further than this after its job's start.
const DROP_DELAY: std::time::Duration = std::time::Duration::from_secs(30);
const JOBS_SEARCHED: usize = 1000;

struct Offered {
    address: Address,
    watch: Watch,
    source: Name,
    timer: Bytes,
}

#[derive(Default)]
pub struct Offers {
    /// One for each version. The other replicas' are struck out with it, or offered again.
    by_id: BTreeMap<EventId, Offered>,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Verdicts {
    pub events: Vec<Event>,
    /// For when those have been published.
    pub strikes: BTreeMap<Name, StrikeRequest>,
}

async fn heads_at(
    node: &Arc<Node>,
    view: &View,
    name: Name,
    reads: Vec<Read>,
) -> Result<Vec<Object>> {
    ensure!(node.is_storing(&name), NotReady, "{name} is down");
    let outcomes = node.replicas().read_all(&name, &reads, true).await?;
    let epoch = node.replicas().attest(&name, view).await?.epoch;
    let is_same = view.topology.stores.get(&name).is_some_and(|store| store.epoch == epoch);
    ensure!(is_same, Conflict, "{name} has restarted");
    let head = |outcome: proto::internal::Outcome| {
        Ok(outcome.into_result()?.to_replica()?.unwrap_or_default().object)
    };
    outcomes.into_iter().map(head).collect()
}

impl Offers {
    pub fn add(&mut self, source: &Name, Offer { timer, watch: stored }: Offer) -> Result<()> {
        let watch: Watch = decode(&stored)?;
        let address = Address::from_joined(&watch.address)?;
        let id = event_id(&address, watch.version.dot);
        let known = self.by_id.get(&id).map(|known| known.watch.detail());
        self.bytes += if known.is_none() { stored.len() } else { 0 };
        if known < Some(watch.detail()) {
            self.by_id.insert(id, Offered { address, watch, source: source.clone(), timer });
        }
        Ok(())
    }

    async fn evidence(&self, node: &Arc<Node>, view: &View) -> Result<Vec<Evidence>> {
        let offers = Vec::from_iter(self.by_id.values());
        let mut all = Vec::new();
        for offer in &offers {
            let replicas = view.primaries(&offer.address)?.len();
            all.push(Evidence { replicas, have_all_answered: true, ..Evidence::default() });
        }
        let shares = by_holder(view, offers.iter().map(|offer| &offer.address))?;
        let read = |&at: &usize| Read {
            address: offers[at].watch.address.clone(),
            head: true,
            ..Read::default()
        };
        let ask = |(name, places): (&Name, &Vec<usize>)| {
            heads_at(node, view, name.clone(), places.iter().map(read).collect())
        };
        let asks = Vec::from_iter(shares.iter().map(ask));
        for (heads, (name, places)) in join_all(asks).await.into_iter().zip(&shares) {
            let heads = heads.inspect_err(|error| tracing::debug!(%error, "a holder is left out"));
            places.iter().for_each(|&at| all[at].have_all_answered &= heads.is_ok());
            for (&at, head) in places.iter().zip(heads.unwrap_or_default()) {
                let (offer, evidence) = (offers[at], &mut all[at]);
                if offer.source == *name {
                    evidence.at_source = Some(head.clone());
                }
                match view.primaries(&offer.address)?.contains(name) {
                    true => evidence.primaries.push(head),
                    false => evidence.others.push(head),
                }
            }
        }
        Ok(all)
    }

    pub async fn judge(self, node: &Arc<Node>, feed: FeedId, quiet: Stamp) -> Result<Verdicts> {
        let before = node.view();
        let (evidence, view) = (self.evidence(node, &before).await?, node.view());
        ensure!(view.topology.layout == before.topology.layout, Moved, "partitions have moved");
        let mut verdicts = Verdicts::default();
        for ((id, Offered { address, watch, source, timer }), evidence) in
            self.by_id.into_iter().zip(evidence)
        {
            let (rules, strikes) = (view.catalog.rules_at(&address)?, &mut verdicts.strikes);
            let fate = watch.fate(&evidence, rules, quiet);
            kv_cluster::planted!("unjudged-event", let fate = Fate::Gone);
            let name = Bytes::from(watches::name(address.bucket_prefix(), id));
            let blank = || StrikeRequest { feed, ..StrikeRequest::default() };
            if matches!(fate, Fate::Gone | Fate::Repeated) {
                for holder in view.holders(&address)?.filter(|holder| **holder != source) {
                    strikes.entry(holder.clone()).or_insert_with(blank).watches.push(name.clone());
                }
            }
            let at_source = strikes.entry(source).or_insert_with(blank);
            match fate {
                Fate::Doubtful => {
                    let waited = view.times.agreed.since(watch.due_at(rules).unwrap_or(quiet));
                    let millis = until_next_judging(waited).as_millis() as u64;
                    at_source.doubted.push(Doubt { timer, millis });
                }
                Fate::Elsewhere => {
                    at_source.released.push(Release { timer, watch_digest: digest(&watch) })
                }
                Fate::Gone | Fate::Repeated => {
                    at_source.watches.push(name);
                    at_source.timers.push(timer);
                }
            }
            if fate == Fate::Gone {
                let (cause, at) = watch.ending(&evidence, rules, quiet);
                let Watch { address, metadata, left, .. } = watch;
                let author = left.map(|left| left.author).unwrap_or_default();
                verdicts.events.push(Event { id, address, cause, at, author, metadata });
            }
        }
        verdicts.events.sort_by_key(|event| event.at);
        name_the_drops(node, &mut verdicts.events).await?;
        Ok(verdicts)
    }
}

/// A cut does not say which job made it, but they have the same date.
async fn name_the_drops(node: &Node, events: &mut [Event]) -> Result<()> {
    let dropped = Vec::from_iter(events.iter_mut().filter(|event| event.cause == Cause::Dropped));
    if dropped.is_empty() {
        return Ok(());
    }
    let mut jobs =
        node.find_jobs(&JobQuery { limit: JOBS_SEARCHED, ..JobQuery::default() }).await?;
    jobs.retain(|job| job.spec.task == Task::Drop && job.spec.decides.is_none());
    for event in dropped {
        let address = Address::from_joined(&event.address)?;
        let is_its = |job: &&Job| {
            let scope = &job.spec.filter.scope;
            (event.at.minus(DROP_DELAY)..=event.at).contains(&job.spec.start)
                && scope.bucket_type == address.bucket_type()
                && scope.has(address.bucket())
        };
        if let Some(job) = jobs.iter().filter(is_its).max_by_key(|job| job.spec.start) {
            event.author = Author { job: Some(job.id), caller: job.spec.started_by.clone() };
        }
    }
    Ok(())
}
