//! What must become true by itself once the faults and the workload have stopped.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt, TryStreamExt};
use kv_core::layout::tree;
use proto::v1::{self, DeleteMode, JobKind, ReplicaState};
use tokio::time::Instant;
use tonic::Status;

use super::gateway::{Gateway, value_of};
use super::history::{History, Place, Quorum, Site};
use super::kinds::{BUCKETS, INDEX, KINDS, OWN_TTL, kind_of};
use super::machines::{MIRROR, PEER};
use super::nemesis::World;
use crate::{Client, PATIENCE, number};

const KEYS_AT_ONCE: usize = 16;

pub type Checked<T = ()> = Result<T, Status>;

pub fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(Status::failed_precondition(otherwise())) }
}

/// Tries a check until it holds, and fails with its last complaint if it never does.
pub async fn in_the_end<T, F: Future<Output = Checked<T>>>(
    world: &mut World,
    check: impl Fn() -> F,
) -> Result<T, String> {
    let tried = world.attend(async {
        let began = Instant::now();
        loop {
            match check().await {
                Err(_) if began.elapsed() < PATIENCE => {
                    tokio::time::sleep(Duration::from_secs(1)).await
                }
                outcome => {
                    return outcome
                        .map_err(|status| format!("after healing, {}", status.message()));
                }
            }
        }
    });
    tried.await?
}

async fn jobs(client: &Client) -> Checked<Vec<v1::Job>> {
    let request = v1::ListJobsRequest { page_size: 10_000, ..Default::default() };
    Ok(client.jobs().list_jobs(request).await?.into_inner().jobs)
}

async fn check_no_work_is_left(client: &Client) -> Checked {
    let status = client.cluster().get_status(v1::GetStatusRequest {}).await?.into_inner();
    require(status.blockers.is_empty(), || format!("there are blockers: {:?}", status.blockers))?;
    require(
        status.members.iter().all(|member| member.hints_for.is_empty() && member.owes.is_empty()),
        || "hints or notes are left".to_owned(),
    )?;
    let unfinished = jobs(client).await?.into_iter().find(|job| !job.state().has_ended());
    require(unfinished.is_none(), || format!("P7: a job does not end: {unfinished:?}"))
}

/// The chain is whole, and has the start and the end of each job that was asked for, once.
async fn check_trail(client: &Client) -> Checked {
    let (jobs, trail) = (jobs(client).await?, client.trail().await?);
    jobs.iter().filter(|job| !job.automatic).try_for_each(|job| {
        let own = trail.iter().filter(|event| event.job_id == job.job_id && event.kind != "job");
        let outcomes = Vec::from_iter(own.map(|event| event.outcome.clone()));
        require(outcomes == ["accepted".to_owned(), job.state().word()], || {
            format!("the audit trail has {outcomes:?} for job {}", job.job_id)
        })
    })
}

/// No client read does the repair here: InspectKey changes nothing.
pub async fn check_replicas(client: &Client, places: &BTreeSet<Place>) -> Checked {
    let check = |place: Place| async move {
        let (bucket_type, bucket, key) =
            (place.bucket_type.to_owned(), place.bucket.to_owned(), place.key.clone());
        let replicas = client
            .cluster()
            .inspect_key(v1::InspectKeyRequest { bucket_type, bucket, key })
            .await?
            .into_inner()
            .replicas;
        let held =
            |replica: &v1::Replica| (replica.state(), replica.sibling_count, replica.last_modified);
        let is_clean = |replica: &v1::Replica| {
            let is_short_lived = kind_of(place.bucket_type).ttls.len() > 1;
            replica.state() == ReplicaState::Absent
                || (replica.state() == ReplicaState::Live && !is_short_lived)
        };
        let agree = replicas.iter().all(|replica| {
            replica.primary && held(replica) == held(&replicas[0]) && is_clean(replica)
        });
        require(agree, || {
            format!(
                "the replicas of {place} differ, or hold what should be gone: {:?}",
                Vec::from_iter(replicas.iter().map(|r| (&r.node, held(r))))
            )
        })
    };
    stream::iter(places.clone()).map(check).buffer_unordered(KEYS_AT_ONCE).try_collect().await
}

/// Reads every key, and checks that the index lists exactly what the reads show.
async fn read_all(gateway: &Gateway, places: &BTreeSet<Place>) -> Checked<BTreeSet<(Place, u64)>> {
    let (mut read, mut listed) = (BTreeSet::new(), BTreeSet::new());
    let get = |place: Place| async move {
        gateway.get(&place, Quorum::Final).await.map(|(basis, _)| (place, basis))
    };
    let mut reads = stream::iter(places.clone()).map(get).buffer_unordered(KEYS_AT_ONCE);
    while let Some((place, basis)) = reads.try_next().await? {
        read.extend(basis.values.into_iter().map(|value| (place.clone(), value)));
    }
    for (kind, bucket) in KINDS.iter().flat_map(|kind| BUCKETS.map(|bucket| (kind, bucket))) {
        let query = gateway.client.bucket(kind.name, bucket).query_request(INDEX);
        let query = v1::QueryRequest { from: number(0), page_size: 10_000, ..query };
        for found in gateway.client.key_value().query(query).await?.into_inner().matches {
            listed.insert((
                Place { bucket_type: kind.name, bucket, key: found.key.clone() },
                value_of(&found),
            ));
        }
    }
    require(read == listed, || {
        format!("an index differs from its objects: {:?}", read.symmetric_difference(&listed))
    })?;
    Ok(read)
}

async fn check_trees(main: &Client, peer: &Client) -> Checked {
    let (ours, theirs) = (main.root(3).await?, peer.root(3).await?);
    require(ours.len() == theirs.len(), || "the clusters' roots differ in size".to_owned())?;
    let Some(&branch) = tree::differences(0.., &ours, &theirs).first() else { return Ok(()) };
    let segments = tree::segments_of(&[branch]).collect();
    let request = v1::FetchClocksNvalRequest { n_val: 3, segments, ..Default::default() };
    let ours = main.folds().fetch_clocks_nval(request.clone()).await?.get_mut().message().await?;
    let theirs = peer.folds().fetch_clocks_nval(request).await?.get_mut().message().await?;
    let complaint = format!("the clusters' trees differ: {ours:?} against {theirs:?}");
    Err(Status::failed_precondition(complaint))
}

/// Returns the number of tombstones that the remembered jobs have reaped.
pub async fn check(world: &mut World, history: &Arc<History>) -> Result<u64, String> {
    let keys =
        history.events().into_iter().map(|event| event.place).filter(|place| !place.key.is_empty());
    let places = &keys.collect::<BTreeSet<_>>();
    let gateway = |site, client| Gateway {
        name: format!("{site:?}"),
        client,
        site,
        history: history.clone(),
    };
    let main = &gateway(Site::Main, world.client());
    let (peer, mirror) = (
        &gateway(Site::Peer, world.machines.client(PEER)),
        &gateway(Site::Mirror, world.machines.client(MIRROR)),
    );

    world.calm().await?;
    // So that no value expires between two of the comparisons.
    world.attend(tokio::time::sleep(2 * OWN_TTL)).await?;
    in_the_end(world, || async {
        for kind in KINDS.iter().filter(|kind| kind.delete_mode == DeleteMode::Keep) {
            let filter = Some(main.client.bucket(kind.name, "").filter());
            let request = v1::ReapTombsRequest {
                filter,
                change_method: v1::ChangeMethod::Job.into(),
                ..Default::default()
            };
            for client in [&main.client, &peer.client] {
                let job_id = client.folds().reap_tombs(request.clone()).await?.into_inner().job_id;
                client
                    .jobs()
                    .wait_job(v1::WaitJobRequest { job_id, timeout: crate::seconds(20) })
                    .await?;
            }
        }
        for cluster in [main, peer, mirror] {
            check_replicas(&cluster.client, places).await?;
            check_no_work_is_left(&cluster.client).await?;
            check_trail(&cluster.client).await?;
        }
        check_trees(&main.client, &peer.client).await?;
        check_trees(&main.client, &mirror.client).await
    })
    .await?;
    in_the_end(world, || async {
        let ours = read_all(main, places).await?;
        for other in [peer, mirror] {
            let theirs = read_all(other, places).await?;
            require(ours == theirs, || {
                format!("{} differs: {:?}", other.name, ours.symmetric_difference(&theirs))
            })?;
        }
        Ok(())
    })
    .await?;

    let kept_up = in_the_end(world, || main.client.root(3)).await?;
    world.wipe_the_trees();
    world.calm().await?;
    if in_the_end(world, || main.client.root(3)).await? != kept_up {
        return Err("the trees differ from a rebuild".to_owned());
    }
    let reaps = in_the_end(world, || jobs(&main.client))
        .await?
        .into_iter()
        .filter(|job| job.kind() == JobKind::ReapTombs);
    Ok(reaps.map(|job| job.changed).sum())
}
