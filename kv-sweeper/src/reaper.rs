//! The reaper: it carries the messages of the protocol in [`kv_core::reap`], to this cluster's
//! primaries and to every cluster that the type is connected to.
//!
//! A tombstone that is spent is simply removed wherever it can be. Any other is removed only
//! after every primary of every cluster has fsynced it, and each has committed the fence.
//!
//! Invariant: a failure at any step leaves tombstones behind, and never a value uncovered.

use futures::future::try_join_all;
use kv_core::control::Command;
use kv_core::encoding::encode;
use kv_core::peer::{Call, Peer};
use kv_core::reap::{self, Answer, Fence};
use kv_core::replica::Replica;
use kv_core::{Error, Name, Reason, Result, Stamp, View};
use kv_rpc::peers::Group;
use proto::internal::Write;
use proto::internal::write::Action;

use crate::run::Run;
use crate::turn::{Heads, Tally};

type Named<T> = Result<T, (Name, Error)>;

impl Run {
    pub async fn reap(&self, view: &View, heads: &Heads) -> Result<Tally> {
        let (mut spent, mut others) = (Vec::new(), Vec::new());
        let usable: Vec<_> =
            view.ring().nodes().iter().filter(|name| self.node.is_readable(name, view)).collect();
        for (place, (address, tombstone)) in heads.iter().enumerate() {
            if view.catalog.rules_at(address)?.is_spent(tombstone, view.times.agreed) {
                spent.push((
                    place,
                    Write::new(address, Action::ReapSpent(encode(tombstone).into())),
                ));
            } else if let Some(absent) =
                view.primaries(address)?.iter().find(|name| !usable.contains(name))
            {
                self.missed(absent, Reason::NotReady.because("it cannot vouch for tombstones"));
            } else {
                others.push(place);
            }
        }
        kv_rpc::planted!("reap-without-evidence", let spent = {
            others.clear();
            let reap = |(address, tombstone): &_| Write::new(address, Action::Reap(encode(tombstone).into()));
            heads.iter().map(reap).enumerate().collect()
        });
        let mut tally = Tally::new(heads.len());
        self.send(view, spent, &mut tally).await?;
        if !others.is_empty()
            && let Err((holder, error)) =
                self.reap_on_evidence(view, heads, others, &mut tally).await
        {
            self.missed(&holder, error);
        }
        Ok(tally)
    }

    async fn reap_on_evidence(
        &self,
        view: &View,
        heads: &Heads,
        mut places: Vec<usize>,
        tally: &mut Tally,
    ) -> Named<()> {
        let (node, bucket_type) = (&self.node, &self.spec.filter.scope.bucket_type);
        let here = |error| (node.name.clone(), error);
        if let Some(job) = view.job_that_stops_reaping() {
            return Err(here(
                Reason::Conflict.because(format!("reaping waits for job {}", job.id)),
            ));
        }

        // Step 1.
        let group = node.survey(view, bucket_type).await?;
        let holders = group
            .iter()
            .map(|(peer, standing)| (standing.settled.min(standing.delivered), &peer.name));
        let (settled, holder) =
            holders.fold((node.settled_with_peers(view, bucket_type), &node.name), Ord::min);
        if places.extract_if(.., |place| !reap::is_settled(&heads[*place].1, settled)).count() > 0 {
            self.missed(holder, Reason::NotReady.because("it may still hold undelivered writes"));
        }
        if places.is_empty() {
            return Ok(());
        }

        let tombstones = || places.iter().map(|&place| &heads[place]);
        let merges = tombstones().map(|(address, tombstone)| {
            Write::merge(address, &Replica::unproven(tombstone.clone()))
        });
        let fence = self.fence(view, &group, settled, merges.collect()).await?;

        // Step 4. Each primary waits for this later view, which holds the fence.
        let removals: Vec<_> = tombstones()
            .map(|(address, tombstone)| Write::new(address, Action::Reap(encode(tombstone).into())))
            .collect();
        self.send(&node.view(), places.iter().copied().zip(removals.clone()).collect(), tally)
            .await
            .map_err(here)?;
        let remove = |(peer, _): &(Peer, _)| {
            self.ask::<()>(peer.clone(), Call::Reap { fence }, removals.clone())
        };
        try_join_all(group.iter().map(remove).collect::<Vec<_>>()).await.map(drop)
    }

    /// Steps 2 and 3.
    async fn fence(
        &self,
        view: &View,
        group: &Group,
        settled: Stamp,
        merges: Vec<Write>,
    ) -> Named<Fence> {
        let here = |error| (self.node.name.clone(), error);
        let vouch = |(peer, _): &(Peer, _)| {
            self.ask::<Vec<Answer>>(peer.clone(), Call::Vouch, merges.clone())
        };
        let theirs = try_join_all(group.iter().map(vouch).collect::<Vec<_>>()).await?;
        let answers = self.node.vouch(view, merges).await.map_err(here)?;
        let fence = Fence::new(theirs.iter().flatten().chain(&answers), settled);
        for ((peer, standing), answers) in group.iter().zip(theirs) {
            self.ask::<()>(
                peer.clone(),
                Call::CommitFence { topology: standing.topology, fence, answers },
                Vec::new(),
            )
            .await?;
        }
        let commit = Command::CommitFence { topology: view.topology.changed_at, fence, answers };
        self.node.propose(commit).await.map_err(here).map(|_| fence)
    }

    async fn ask<T: serde::de::DeserializeOwned>(
        &self,
        peer: Peer,
        call: Call,
        writes: Vec<Write>,
    ) -> Named<T> {
        self.node.ask_peer(&peer, &call, writes).await.map_err(|error| (peer.name, error))
    }
}
