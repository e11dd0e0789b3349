//! What cleaning costs: the clients beside it, a sweep with nothing to do, and time.

use std::time::{Duration, Instant};

use ebb_tests::{eventually_eq, seconds};
use kv_cli::load::{Load, scatter};
use proto::v1::{self, Props, ReplicaState};

use crate::figures::Figures;
use crate::figures::Target::{AtLeast, AtMost};
use crate::rig::{CALLERS, KIB, Rig, keeping, timed};

const KEYS: u64 = 1_000_000;
const WINDOW: Duration = Duration::from_secs(15);

/// Clients write new keys and read others, half and half, at half of the most that they can.
pub async fn foreground(figures: &mut Figures) {
    const READ: u64 = 50_000;
    let mut rig = Rig::start(keeping()).await;
    let doomed = rig.bucket().clone();
    rig.load(0..KEYS, KIB).await;
    rig.gateways.iter_mut().for_each(|bucket| bucket.name = "foreground".to_owned());
    rig.load(0..READ, KIB).await;
    let mixed = async |round: u64, duration, rate| {
        let call = async |caller: usize, call: u64| match call % 2 {
            0 => rig.put(caller, round * KEYS + call, KIB).await,
            _ => Ok(rig.gateways[caller % 3]
                .get(&ebb_tests::key(scatter(call, READ) as usize))
                .await
                .found
                .into()),
        };
        Load { callers: CALLERS, calls: KEYS, duration, rate }.run(call).await.unwrap()
    };
    rig.quiet().await;
    let half = Some(mixed(1, WINDOW / 3, None).await.per_second / 2.0);
    rig.quiet().await;
    figures.add_calls("calls alone", mixed(2, WINDOW, half).await);
    let (began, job) = (Instant::now(), doomed.erase(|_, _| {}).await);
    figures.add_calls("calls beside an erase", mixed(3, WINDOW, half).await);
    let erased = doomed.client.job(&job).await.changed as f64;
    figures.add_judged(
        "erase beside the calls/s",
        erased / began.elapsed().as_secs_f64(),
        AtLeast(5000.0),
    );
    figures.judge("calls beside an erase p99, ms", Some("calls alone p99, ms"), AtMost(1.25));
}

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
