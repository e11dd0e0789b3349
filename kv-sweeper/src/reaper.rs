//! The reaper: it carries the messages of the protocol in [`kv_core::replication::reap`], to this
//! cluster's primaries and to every cluster that the type is connected to.
//!
//! A tombstone that is spent is simply removed wherever it can be. Any other is removed only
//! after every primary of every cluster has fsynced it, and each has committed the fence. A cluster
//! that no link leads to from here takes no tombstone and loses none: it only shows that it holds
//! nothing which they cover.
//!
//! Invariant: a failure at any step leaves tombstones behind, and never a value uncovered.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use kv_core::cluster::peer::{ClusterId, Peer};
use kv_core::cluster::peer_calls::{Call, Vouched};
use kv_core::control::Command;
use kv_core::records::encoding::encode;
use kv_core::replication::reap::{self, Fence};
use kv_core::replication::replica::Replica;
use kv_core::{Address, Error, Name, Object, Reason, Result, Stamp, View};
use kv_replicas::HasReplicas;
use kv_replicas::peers::Group;
use proto::Wire;
use proto::internal::PeerResponse;
use proto::internal::Write;
use proto::internal::write::Action;

use crate::turn::{Heads, Tally, Turn};

type Named<T> = Result<T, (Name, Error)>;

impl Turn<'_> {
    pub async fn reap(&self, view: &View, heads: &Heads) -> Result<Tally> {
        let (mut spent, mut others) = (Vec::new(), Vec::new());
        let usable: Vec<_> =
            view.ring().nodes().iter().filter(|name| self.node.is_readable(name, view)).collect();
        for (place, (address, tombstone)) in heads.iter().enumerate() {
            if view.catalog.rules_at(address)?.is_spent(tombstone, view.agreed()) {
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
        kv_cluster::planted!("reap-without-evidence", let spent = {
            others.clear();
            let reap = |(address, tombstone): &_| Write::new(address, Action::Reap(encode(tombstone).into()));
            heads.iter().map(reap).enumerate().collect()
        });
        let mut tally = Tally::new(heads.len());
        self.send(view, spent, false, &mut tally).await?;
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
        let (node, bucket_type) = (&self.node, heads[places[0]].0.bucket_type());
        let here = |error| (node.name.clone(), error);
        if let Some(job) = view.job_that_stops_reaping() {
            return Err(here(
                Reason::Conflict.because(format!("reaping waits for job {}", job.id)),
            ));
        }

        // Step 1.
        let mut group = node.replicas().survey(view, |peer| peer.shares(bucket_type)).await?;
        let (flow, own) = (view.topology.flow(bucket_type), view.topology.own_id());
        let is_reached = |peer: &Peer| flow.leads(own, &peer.id);
        let merges_everywhere = false;
        kv_cluster::planted!("against-the-link", let merges_everywhere = true);
        let is_reached = |peer: &Peer| merges_everywhere || is_reached(peer);
        group.retain(|(peer, theirs)| is_reached(peer) || theirs.digests.contains_key(bucket_type));
        let holders = group.iter().map(|(peer, theirs)| {
            // One that takes no tombstone from here must have brought its own to all its primaries.
            let shared = if is_reached(peer) { Stamp::MAX } else { theirs.shared };
            (theirs.settled.min(theirs.delivered).min(shared), &peer.name)
        });
        let (settled, holder) =
            holders.fold((node.settled_with_peers(view, bucket_type), &node.name), Ord::min);
        if places.extract_if(.., |place| !reap::is_settled(&heads[*place].1, settled)).count() > 0 {
            self.missed(holder, Reason::NotReady.because("it may still hold undelivered writes"));
        }
        if places.is_empty() {
            return Ok(());
        }

        let tombstones: Vec<_> = places.iter().map(|&place| &heads[place]).collect();
        let among = BTreeSet::from_iter(
            group.iter().map(|(peer, _)| &*peer.id).chain([own]).map(str::to_owned),
        );
        let (fence, contradicted) =
            self.fence(view, (&group, &among), is_reached, settled, &tombstones).await?;
        if !group.is_empty() {
            node.propose(Command::ConfirmFence { fence, among: among.clone() })
                .await
                .map_err(here)?;
        }
        let mut at = 0..;
        places.retain(|_| at.next().is_some_and(|at| !contradicted.contains(&at)));
        group.retain(|(peer, _)| is_reached(peer));

        // Step 4. Each primary waits for this later view, which holds the fence.
        let removal = |&place: &usize| {
            let (address, tombstone) = &heads[place];
            Write::new(address, Action::Reap(encode(tombstone).into()))
        };
        let removals: Vec<_> = places.iter().map(removal).collect();
        self.send(
            &node.view(),
            places.iter().copied().zip(removals.clone()).collect(),
            false,
            tally,
        )
        .await
        .map_err(here)?;
        let remove = |(peer, _): &(Peer, _)| {
            self.ask::<()>(
                peer.clone(),
                Call::Reap { fence, among: among.clone() },
                removals.clone(),
            )
        };
        try_join_all(group.iter().map(remove).collect::<Vec<_>>()).await.map(drop)
    }

    /// Steps 2 and 3. Also gives the places of the tombstones that must stay.
    async fn fence(
        &self,
        view: &View,
        (group, among): (&Group, &BTreeSet<ClusterId>),
        is_reached: impl Fn(&Peer) -> bool,
        settled: Stamp,
        tombstones: &[&(Address, Object)],
    ) -> Named<(Fence, BTreeSet<usize>)> {
        let here = |error| (self.node.name.clone(), error);
        let writes = |merges: bool| -> Vec<_> {
            let write = |(address, tombstone): &&(Address, Object)| match merges {
                true => Write::merge(address, &Replica::unproven(tombstone.clone())),
                false => Write::new(address, Action::Check(encode(tombstone).into())),
            };
            tombstones.iter().map(write).collect()
        };
        let vouch = |(peer, _): &(Peer, _)| {
            self.ask::<Vouched>(peer.clone(), Call::Vouch, writes(is_reached(peer)))
        };
        let theirs = try_join_all(group.iter().map(vouch).collect::<Vec<_>>()).await?;
        let answers = self.node.replicas().vouch(view, writes(true)).await.map_err(here)?.answers;
        let fence = Fence::new(theirs.iter().flat_map(|of| &of.answers).chain(&answers), settled);
        let contradicted = theirs.iter().flat_map(|of| of.contradicted.clone()).collect();
        for ((peer, standing), Vouched { answers, .. }) in group.iter().zip(theirs) {
            self.ask::<()>(
                peer.clone(),
                Call::CommitFence {
                    topology: standing.topology,
                    fence,
                    answers,
                    among: among.clone(),
                },
                Vec::new(),
            )
            .await?;
        }
        let commit = Command::CommitFence {
            topology: view.topology.changed_at,
            fence,
            answers,
            among: among.clone(),
        };
        self.node.propose(commit).await.map_err(here).map(|_| (fence, contradicted))
    }

    async fn ask<T: Wire<PeerResponse>>(
        &self,
        peer: Peer,
        call: Call,
        writes: Vec<Write>,
    ) -> Named<T> {
        self.node
            .replicas()
            .ask_peer(&peer, &call, writes)
            .await
            .map_err(|error| (peer.name, error))
    }
}
