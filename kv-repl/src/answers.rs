//! What this cluster does for a peer that calls it, within the peer's [`Rights`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kv_cluster::{Fsync, Node};
use kv_core::cluster::job::{JobQuery, JobSpec};
use kv_core::cluster::old_copies::SharedReaps;
use kv_core::cluster::peer::PeerChange;
use kv_core::cluster::peer_calls::{Call, Delivered};
use kv_core::cluster::peer_rights::{Carried, Grant, Rights};
use kv_core::control::{BackupChange, Command};
use kv_core::records::encoding::decode_head;
use kv_core::scans::fold::Select;
use kv_core::{Address, Reason, Result, View, ensure};
use kv_replicas::HasReplicas;
use kv_replicas::trees::TreeSource;
use proto::Wire;
use proto::internal::write::Action;
use proto::internal::{Entry, Origin, PeerRequest, PeerResponse, Write, WriteRequest};
use tokio::time::Instant;

use crate::rules;
use crate::trees::LocalTrees;

fn with(answer: impl Wire<PeerResponse>) -> PeerResponse {
    answer.to_wire()
}

fn check_writes(rights: &Rights, call: &Call, writes: &[Write]) -> Result<()> {
    let mut checked = BTreeSet::new();
    for write in writes {
        let carried = match (&write.action, &write.hint_for, &write.stored_at) {
            (Some(Action::Merge(copy)), None, None) => {
                rights.check_date(decode_head(&copy.object)?.latest_date())?;
                Carried::Merge
            }
            (Some(Action::Check(_)), None, None) => Carried::Check,
            (Some(Action::Reap(_)), None, None) => Carried::Reap,
            _ => Carried::Other,
        };
        let address = Address::from_joined(&write.address)?;
        if checked.insert((carried, address.bucket_type().to_owned())) {
            rights.check_write(call, carried, address.bucket_type())?;
        }
    }
    Ok(())
}

/// Step 3 of [`kv_core::cluster::old_copies`].
async fn check_neither_is_old(node: &Node, from: &str, theirs: SharedReaps) -> Result<()> {
    let check_own =
        |view: &View| view.reaps_shared_with(from).check_against(theirs, view.topology.own_id());
    theirs.check_against(node.view().reaps_shared_with(from), from)?;
    match check_own(&node.view()) {
        Ok(()) => Ok(()),
        Err(_) => check_own(&*node.current_view().await?),
    }
}

pub async fn answer(node: &Arc<Node>, grant: Grant, request: PeerRequest) -> Result<PeerResponse> {
    let (PeerRequest { from, call, writes, shared_reaps }, (view, now)) =
        (request, node.serving()?);
    let (rights, call) = (Rights::of(&from, grant, &view, now)?, Call::from_wire(call)?);
    rights.check_call(&call)?;
    check_writes(&rights, &call, &writes)?;
    match Option::from_wire(shared_reaps)? {
        None if matches!(call, Call::Standing) => {}
        theirs => check_neither_is_old(node, &from, theirs.unwrap_or_default()).await?,
    }
    Ok(match call {
        Call::Standing => with(node.standing(&view)),
        Call::Catalog => rights.catalog().to_wire(),
        Call::Count(filter) => with(node.replicas().count(*filter, Select::Live).await?.0),
        Call::Receive { addresses, types } => with(
            rules::change(
                node,
                &from,
                PeerChange::Receive { id: from.clone(), addresses, types, at: now },
            )
            .await?,
        ),
        Call::Share { name, theirs } => with(rules::take(node, &from, &name, &theirs).await?),
        Call::Remember { purges } => with(
            node.propose(Command::ChangeBackups(BackupChange::Remember { purges }))
                .await
                .map(drop)?,
        ),
        Call::Deliver { digests } => {
            with(take_delivery(node, &view, from, &digests, writes).await?)
        }
        Call::Vouch => with(node.replicas().vouch(&view, writes).await?),
        Call::CommitFence { topology, fence, answers, among } => with(
            node.propose(Command::CommitFence { topology, fence, answers, among })
                .await
                .map(drop)?,
        ),
        Call::Reap { fence, among } => {
            let has_fence = |view: &View| view.times.fence.includes(fence);
            let fenced =
                tokio::time::timeout(std::time::Duration::from_secs(3), node.view_where(has_fence))
                    .await;
            let view = fenced
                .map_err(|_| Reason::NotReady.because("this member has not got the fence"))?;
            // The writes are what shows the caller's right to this.
            if !writes.is_empty() {
                node.propose(Command::ConfirmFence { fence, among }).await?;
            }
            let request =
                WriteRequest { writes, origin: Origin::Job.into(), ..WriteRequest::default() };
            let shares = node.replicas().write_primaries(&view, request).await?;
            with(shares.into_iter().try_for_each(|(_, _, response)| response.map(drop))?)
        }
        Call::StartJob(spec) => {
            let asked = rules::asked_by(node, &from);
            let spec = JobSpec { started_by: asked.by.clone(), ..*spec };
            with(node.start_job(Some(asked), spec).await?)
        }
        Call::Job(id) => {
            let query = JobQuery { id: Some(id), limit: 1, ..JobQuery::default() };
            let job = node.find_jobs(&query).await?.pop();
            job.iter().try_for_each(|job| rights.check_part(&job.spec))?;
            with(job)
        }
        Call::Hashes { trees, branches, segments } => PeerResponse {
            hashes: LocalTrees::new(node, &view, trees).hashes(&branches, segments).await?,
            ..with(())
        },
        Call::Heads { trees, segments, from, limit } => {
            let (heads, next) =
                LocalTrees::new(node, &view, trees).heads(&segments, from, limit).await?;
            PeerResponse {
                heads: heads.iter().map(|(address, head)| Entry::head(address, head)).collect(),
                next: next.to_wire(),
                ..with(())
            }
        }
    })
}

/// A copy is delivered once every primary that is up has fsynced it, and at least one is up. They
/// owe it to the rest.
async fn take_delivery(
    node: &Arc<Node>,
    view: &View,
    from: String,
    digests: &BTreeMap<String, u64>,
    writes: Vec<Write>,
) -> Result<Delivered> {
    let mut delivered = Delivered::default();
    let differs = |(name, digest): &(&String, &u64)| {
        !view.catalog.bucket_type(name).is_ok_and(|ours| ours.digest() == **digest)
    };
    delivered.differing.extend(digests.iter().filter(differs).map(|(name, _)| name.clone()));
    let (mut places, mut taken) = (Vec::new(), Vec::new());
    for (place, write) in writes.into_iter().enumerate() {
        if !delivered.differing.contains(Address::from_joined(&write.address)?.bucket_type()) {
            places.push(place);
            taken.push(write);
        }
    }

    let (mut is_stored, mut is_changed) = (vec![false; taken.len()], vec![false; taken.len()]);
    let request = WriteRequest {
        writes: taken,
        origin: Origin::Peer.into(),
        from_peer: from,
        sync: Fsync::Delivery.is_made(),
        ..WriteRequest::default()
    };
    let asked = Instant::now();
    for (name, share, response) in node.replicas().write_primaries(view, request).await? {
        let Ok(response) = response else {
            ensure!(!node.is_storing(&name), QuorumNotMet, "{name} did not store the delivery");
            continue;
        };
        Fsync::Delivery.relied_on(&name, asked);
        for (at, outcome) in share.into_iter().zip(response.outcomes) {
            match outcome.into_result() {
                Ok(outcome) => {
                    (is_stored[at], is_changed[at]) = (true, is_changed[at] || outcome.is_changed())
                }
                Err(error) if error.reason == Reason::StaleCopy => {
                    delivered.stale.insert(places[at]);
                    is_stored[at] = true;
                }
                Err(error) => return Err(error),
            }
        }
    }
    ensure!(
        is_stored.iter().all(|stored| *stored),
        QuorumNotMet,
        "some keys have no primary up at the peer"
    );
    delivered.changed = is_changed.into_iter().filter(|changed| *changed).count() as u64;
    Ok(delivered)
}
