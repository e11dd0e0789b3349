//! What cleaning costs when there is nothing to do, and how soon tombstones go.

use std::time::Duration;

use ebb_tests::{eventually_eq, seconds};
use proto::v1::{self, Props, ReplicaState};

use crate::figures::Figures;
use crate::figures::Target::AtMost;
use crate::rig::{Rig, timed};

const KEYS: u64 = 1_000_000;

/// The scheduled sweeps of a few seconds, by their metrics.
pub async fn idle_sweep(figures: &mut Figures) {
    let rig = Rig::start(Props { sweeper_object_ttl: seconds(10), ..Props::default() }).await;
    for (when, keys) in [("new", 0), ("after a million keys", KEYS)] {
        rig.load(0..keys, 16).await;
        while rig.bucket().census().await != [0; 3] {
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
        rig.quiet().await;
        let metrics = async || {
            (
                rig.cluster.metric("ebb_sweeps_total").await,
                rig.cluster.metric("ebb_sweep_examined_total").await,
                rig.cluster.sum("ebb_sweep_seconds_total").await,
            )
        };
        let before = metrics().await;
        tokio::time::sleep(Duration::from_secs(5)).await;
        let after = metrics().await;
        figures.add_judged(
            &format!("idle sweep, {when}: entries read"),
            (after.1 - before.1) as f64,
            AtMost(0.0),
        );
        figures.add_judged(
            &format!("idle sweep, {when}: ms"),
            1000.0 * (after.2 - before.2) / (after.0 - before.0) as f64,
            AtMost(50.0),
        );
    }
}

pub async fn tombstones(figures: &mut Figures) {
    let rig = Rig::start(Props::default()).await;
    let bucket = rig.bucket();
    bucket.load(0..10_000).await;
    bucket.delete_all(0..10_000).await;
    let gone = async {
        eventually_eq!(bucket.census().await, [0, 0, 0]);
        eventually_eq!(bucket.agreeing(9900..10_000, ReplicaState::Absent).await, 100);
    };
    let least_age =
        bucket.props().await.props.and_then(|props: v1::Props| props.delete_delay).unwrap().seconds;
    figures.add_judged(
        "10,000 tombstones gone after their least age, s",
        timed(gone).await - least_age as f64,
        AtMost(11.0),
    );
}
