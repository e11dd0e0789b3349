//! What it costs to have many buckets, types and jobs that have nothing to do.

use std::time::Duration;

use ebb_tests::{Process, key, seconds};
use futures::{StreamExt, stream};
use proto::v1::{DeleteMode, Props};

use crate::figures::Figures;
use crate::figures::Target::AtMost;
use crate::rig::{Rig, timed};

const WATCHED: Duration = Duration::from_secs(20);

pub async fn at_rest(figures: &mut Figures) {
    buckets(figures).await;
    types(figures).await;
    jobs(figures).await;
}

/// Of all the nodes together.
async fn cores_during(nodes: &[Process], work: impl Future) -> f64 {
    let used = || nodes.iter().map(Process::processor_time).sum::<Duration>();
    let before = used();
    let seconds = timed(work).await;
    (used() - before).as_secs_f64() / seconds
}

async fn buckets(figures: &mut Figures) {
    let delete_mode = Some(DeleteMode::Immediate.into());
    let rig = Rig::start(Props { delete_mode, ..Props::default() }).await;
    let bucket = rig.bucket();
    let configure = async |at: usize| {
        let props = Props { allow_mult: Some(false), ..Props::default() };
        rig.finish(bucket.sibling(&at.to_string()).update(props).await.job_id).await;
    };
    stream::iter(0..1000).for_each_concurrent(8, &configure).await;
    let deletes = WATCHED.as_secs() as usize;
    bucket.load(0..deletes + 1).await;
    rig.quiet().await;

    let delete_each_second = async {
        for at in 0..deletes {
            bucket.delete(&key(at)).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    let cores = cores_during(&rig.cluster.nodes, delete_each_second).await;
    figures.add_judged("1,000 buckets, a Delete a second: cores", cores, AtMost(0.2));
    let list = async {
        let pages = bucket.sibling("").find_keys(|_| {}).await;
        assert_eq!(pages.iter().flat_map(|page| &page.keys).count(), 1);
    };
    figures.add_judged("1,000 buckets: listing the one key, s", timed(list).await, AtMost(1.0));
}

async fn types(figures: &mut Figures) {
    let rig = Rig::start(Props::default()).await;
    let create = async |at: usize| {
        let props = Props { sweeper_object_ttl: seconds(10), ..Props::default() };
        rig.bucket().client.create(&at.to_string(), props).await;
    };
    stream::iter(0..400).for_each_concurrent(8, &create).await;
    let cores = cores_during(&rig.cluster.nodes, tokio::time::sleep(WATCHED)).await;
    figures.add_judged("400 types, each swept every second: cores", cores, AtMost(0.1));
}

async fn jobs(figures: &mut Figures) {
    let mut rig = Rig::start(Props::default()).await;
    rig.cluster.kill(&[2]).await;
    let erase = async |at: usize| rig.bucket().sibling(&at.to_string()).erase(|_, _| {}).await;
    for job in stream::iter(0..600).map(erase).buffered(20).collect::<Vec<_>>().await {
        rig.bucket().client.await_blocked(&job, "n3").await;
    }
    let cores = cores_during(&rig.cluster.nodes[..2], tokio::time::sleep(WATCHED)).await;
    figures.add_judged("600 erases that wait for a node: cores", cores, AtMost(0.1));
}
