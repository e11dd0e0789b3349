//! Two clusters of three nodes, one sending to the other.

use std::time::{Duration, Instant};

use ebb_tests::{Cluster, key};
use kv_cli::load::Load;
use proto::v1::Props;

use crate::figures::Figures;
use crate::figures::Target::AtMost;
use crate::rig::{CALLERS, KIB, Rig, timed};

const KEYS: u64 = 1_000_000;
const FIRST: u64 = 50_000;

/// Lag is the time from a write's acknowledgement until the peer shows it, under steady load.
pub async fn lag_and_full_sync(figures: &mut Figures) {
    let (rig, peer) =
        tokio::join!(Rig::start(Props::default()), Cluster::of(3).with_default_settings().start());
    let (client, there) = (&rig.bucket().client, rig.bucket().via(peer.client()));
    client.add_peer("y", peer.addresses()).await;
    let caught_up = async |count| {
        while there.try_get("k", |_| {}).await.is_err() || there.stats().await.total_count < count {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    caught_up(0).await;
    let peak = rig.puts(Load::closed(CALLERS, FIRST), 0, KIB).await.per_second;
    figures.add("PUT/s with a peer", peak);
    caught_up(FIRST).await;

    let load = Load { rate: Some(peak / 2.0), ..Load::closed(CALLERS, (peak * 7.5) as u64) };
    let (acknowledged, mut samples) = tokio::sync::mpsc::unbounded_channel();
    let rig = &rig;
    let steady = load.run(async move |caller, call| {
        rig.put(caller, FIRST + call, KIB).await?;
        if call % 100 == 0 {
            acknowledged.send((FIRST + call, Instant::now()))?;
        }
        Ok(1)
    });
    let watch = async {
        let mut lags = Vec::new();
        while let Some((number, written)) = samples.recv().await {
            while !there.get(&key(number as usize)).await.found {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            lags.push(Instant::elapsed(&written));
        }
        lags.sort();
        lags
    };
    let (written, lags) = tokio::join!(steady, watch);
    let millis = |percent: usize| lags[(lags.len() - 1) * percent / 100].as_secs_f64() * 1000.0;
    figures.add("lag at half of that, p50, ms", millis(50));
    figures.add_judged("lag at half of that, p99, ms", millis(99), AtMost(1000.0));

    rig.load(FIRST + written.unwrap().objects..KEYS, 16).await;
    caught_up(KEYS).await;
    client.await_settled().await;
    let sync = async { assert_eq!(client.full_sync("y").await, (0, 0)) };
    figures.add_judged(
        "full-sync of a million keys that agree, ms",
        1000.0 * timed(sync).await,
        AtMost(1000.0),
    );
}
