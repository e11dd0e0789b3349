//! One cluster as it grows from half a million keys to five million.

use std::time::Duration;

use ebb_tests::{eventually, now};
use kv_cli::load::Load;
use proto::time::timestamp;

use crate::figures::Target::{AtLeast, AtMost};
use crate::figures::{Figures, median};
use crate::rig::{CALLERS, Rig, keeping, timed};

const VALUE_BYTES: usize = 100;
const SAMPLE: u64 = 40_000;
const YEAR: Duration = Duration::from_secs(365 * 86_400);

async fn thrice(measure: impl AsyncFn(u64) -> f64) -> f64 {
    median(vec![measure(0).await, measure(1).await, measure(2).await])
}

pub async fn grow(figures: &mut Figures) {
    let mut rig = Rig::start(keeping()).await;
    // One key in a hundred is old.
    let load = async |keys| {
        rig.load_with(keys, VALUE_BYTES, |number, put| {
            put.last_modified = timestamp(now().minus(2 * YEAR)).filter(|_| number % 100 == 0)
        })
        .await;
        rig.quiet().await;
    };
    let put_rate = async |first: u64| {
        thrice(async |round| {
            rig.puts(Load::closed(CALLERS, SAMPLE), first + round * SAMPLE, VALUE_BYTES)
                .await
                .per_second
        })
        .await
    };
    load(0..500_000).await;
    figures.add("PUT/s at 500,000 keys", put_rate(500_000).await);

    load(500_000 + 3 * SAMPLE..2_000_000).await;
    let stats = thrice(async |_| {
        timed(async { assert_eq!(rig.bucket().stats().await.total_count, 2_000_000) }).await
    })
    .await;
    figures.add_judged("ObjectStats/s", 2e6 / stats, AtLeast(1e6));
    let count = async |older_than: Option<Duration>| {
        thrice(async |_| {
            timed(
                rig.bucket()
                    .count(|filter| filter.older_than = older_than.map(proto::time::from_duration)),
            )
            .await
        })
        .await
    };
    figures.add("count of 2,000,000 keys, ms", 1000.0 * count(None).await);
    figures.add("count of the oldest 1%, ms", 1000.0 * count(Some(YEAR)).await);
    figures.judge("count of 2,000,000 keys, ms", Some("count of the oldest 1%, ms"), AtLeast(30.0));

    load(2_000_000..5_000_000).await;
    // The change log and the janitors' garbage go only after a while.
    while rig.processor_share(Duration::from_secs(10)).await > 0.03 {}
    figures.add("bytes on a node for each key", rig.highest(ebb_tests::Process::disk_bytes) / 5e6);
    figures.add("PUT/s at 5,000,000 keys", put_rate(5_000_000).await);
    figures.judge("PUT/s at 5,000,000 keys", Some("PUT/s at 500,000 keys"), AtLeast(0.7));
    figures.add_calls(
        "GET at 5,000,000 keys",
        rig.gets(Load::closed(CALLERS, SAMPLE), 5_000_000).await,
    );
    figures.add_judged(
        "peak memory of a node, MiB",
        rig.highest(|node| node.memory("VmHWM")),
        AtMost(512.0),
    );

    // The first start replays the write-ahead logs. The second has only the trees to load.
    for (when, target) in [("kill -9 of all", 3.0), ("another with nothing to replay", 1.0)] {
        rig.cluster.kill_all();
        let restart = async {
            rig.cluster.start(&[0, 1, 2]).await;
            eventually!(
                rig.gateways[0].try_get("k0000001", |_| {}).await.is_ok_and(|got| got.found)
            );
            eventually!(rig.cluster.ebb("fold root 3").await.code == 0);
        };
        let name = format!("Gets and trees answer after {when}, s");
        figures.add_judged(&name, timed(restart).await, AtMost(target));
    }
    rig.quiet().await;
    figures.add_judged(
        "idle node, % of a core",
        100.0 * rig.processor_share(Duration::from_secs(20)).await,
        AtMost(1.0),
    );
}
