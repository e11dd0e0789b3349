//! The time before which every write, Touch and hold of a type has reached its holders here, wherever
//! it was made. Unlike the spread, it goes on through a transfer or a refill.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::cluster::peer::Peer;
use kv_core::replication::spread::Rounds;
use kv_core::{Name, Reason, Result, Stamp, View};
use kv_replicas::HasReplicas;

const PATIENCE: std::time::Duration = std::time::Duration::from_secs(3);

#[derive(Default)]
pub struct Quiet {
    pub time: Stamp,
    rounds: Rounds,
    rewind_version: u64,
}

impl Quiet {
    pub async fn advance(
        &mut self,
        node: &Arc<Node>,
        view: &View,
        bucket_type: &str,
    ) -> Result<()> {
        if self.rewind_version != view.rewind_version() {
            *self = Self { rewind_version: view.rewind_version(), ..Self::default() };
        }
        // A report has been fsynced too, and comes a second sooner.
        let shared = |name: &Name| {
            let contact = node.contact(name);
            let store = contact.current().and_then(|report| report.store.as_ref());
            let store = store.filter(|it| it.is_open && it.rewind_version == self.rewind_version);
            let marks =
                store.map(|store| &store.marks).into_iter().chain(view.times.marks.get(name));
            marks.map(|marks| marks.shared).max().unwrap_or_default()
        };
        let mut time =
            view.topology.storage_nodes().map(shared).fold(view.times.agreed, Stamp::min);
        let sends_here = |peer: &Peer| peer.receives(bucket_type);
        if view.topology.peers.values().any(sends_here) {
            let survey = tokio::time::timeout(PATIENCE, node.replicas().survey(view, sends_here));
            let slow = |_| Reason::NoAnswer.because("a peer is slow to answer");
            let upstream = survey.await.map_err(slow)?.map_err(|(_, error)| error)?;
            let ours = node.standing(view);
            let theirs = || upstream.iter().map(|(_, standing)| standing);
            // A hold brings back what has expired here since it was placed there.
            let holds = theirs().chain([&ours]).map(|it| it.pinning_since);
            let sent = theirs().map(|it| it.settled.min(it.delivered));
            time = sent.chain(holds).fold(time, Stamp::min);
            let is_linked = |peer: &Peer| view.topology.peers.get(&peer.id).is_some_and(sends_here);
            let relayed = upstream.iter().filter(|(peer, _)| !is_linked(peer)).count();
            if relayed > 0 {
                let taken_by = node.clock.now()?.plus(view.topology.max_clock_offset);
                time = self.rounds.observe(time, taken_by, relayed).unwrap_or_default().settled;
            }
        }
        self.time = self.time.max(time);
        Ok(())
    }
}
