//! Disk that comes back, and memory that stays level.

use std::time::{Duration, Instant};

use ebb_tests::{Process, seconds};
use kv_cli::load::Load;
use proto::v1::Props;

use crate::figures::Figures;
use crate::figures::Target::AtMost;
use crate::rig::{CALLERS, KIB, MIB, Rig, keeping, timed};

/// A gibibyte on each node is removed, and the cluster is left idle.
pub async fn disk(figures: &mut Figures) {
    const GIVE_UP: Duration = Duration::from_secs(400);
    for (how, keys, ttl) in
        [("expiry", 1 << 16, 30), ("an erase", 1 << 18, 0), ("a drop", 1 << 20, 0)]
    {
        let rig = Rig::start(Props { backend_object_ttl: seconds(ttl), ..Props::default() }).await;
        rig.load(0..keys, (1 << 30) / keys as usize).await;
        let (full, began) = (rig.highest(Process::disk_bytes) / MIB, Instant::now());
        match how {
            "an erase" => drop(rig.bucket().erase(|_, _| {}).await),
            "a drop" => figures.add_judged(
                "drop of a million keys returns in, s",
                timed(rig.bucket().drop_with(|_| {})).await,
                AtMost(2.0),
            ),
            _ => {}
        }
        while rig.highest(Process::disk_bytes) / MIB > 102.4 && began.elapsed() < GIVE_UP {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        figures.add(&format!("on disk before {how}, MiB"), full);
        let after_removal = began.elapsed().as_secs_f64() - ttl as f64;
        figures.add_judged(
            &format!("under a tenth of a GiB after {how}, s"),
            after_removal,
            AtMost(300.0),
        );
    }
}

/// The highest resident memory of any node during an erase, on nodes restarted just before it.
pub async fn memory(figures: &mut Figures) {
    for keys in [200_000, 2_000_000] {
        let mut rig = Rig::start(keeping()).await;
        rig.load(0..keys, KIB).await;
        rig.quiet().await;
        for node in &mut rig.cluster.nodes {
            node.terminate().await;
        }
        rig.cluster.start_all().await;
        rig.gateways[0].client = rig.cluster.client();
        assert_eq!(rig.finish(rig.bucket().erase(|_, _| {}).await).await, keys);
        figures.add(&format!("erasing {keys} keys, MiB"), rig.highest(|node| node.memory("VmHWM")));
    }
    figures.judge("erasing 2000000 keys, MiB", Some("erasing 200000 keys, MiB"), AtMost(1.2));
}

/// A steady load of new keys for 50 TTL periods, half of them under each kind of TTL.
pub async fn soak(figures: &mut Figures) {
    const TTL: i64 = 6;
    const RATE: u64 = 3000;
    let mut rig = Rig::start(Props { backend_object_ttl: seconds(TTL), ..Props::default() }).await;
    let swept = rig.bucket().sibling("swept");
    swept.update(Props { sweeper_object_ttl: seconds(TTL), ..Props::default() }).await;
    rig.gateways.iter_mut().for_each(|bucket| bucket.name = "backend".to_owned());
    let put = async |caller: usize, call: u64| {
        let bucket = if call.is_multiple_of(2) { rig.bucket() } else { &swept };
        let request = bucket.put_request(&call.to_string(), kv_cli::load::noise(call, KIB));
        Ok(rig.gateways[caller % 3].client.key_value().put(request).await.map(|_| 1)?)
    };
    let load = Load { rate: Some(RATE as f64), ..Load::closed(CALLERS, 50 * TTL as u64 * RATE) };
    let watch = async {
        let mut peaks = [(0f64, 0f64); 5];
        for (disk, memory) in &mut peaks {
            for _ in 0..10 * TTL {
                tokio::time::sleep(Duration::from_secs(1)).await;
                *disk = disk.max(rig.highest(Process::disk_bytes) / MIB);
                *memory = memory.max(rig.highest(|node| node.memory("VmRSS")));
            }
        }
        peaks
    };
    let (calls, peaks) = tokio::join!(load.run(put), watch);
    let name = |what: &str, tens: usize| {
        format!("peak {what} in periods {} to {}, MiB", 10 * tens + 1, 10 * tens + 10)
    };
    for (tens, (disk, memory)) in peaks.into_iter().enumerate() {
        figures.add(&name("disk", tens), disk);
        figures.add(&name("memory", tens), memory);
    }
    ["disk", "memory"]
        .into_iter()
        .for_each(|what| figures.judge(&name(what, 4), Some(&name(what, 2)), AtMost(1.15)));
    let calls = calls.unwrap();
    figures.add_calls("PUT", calls);
    figures.judge("PUT p99, ms", None, AtMost(25.0));
    figures.add_judged("write stalls", rig.highest(Process::write_stalls), AtMost(0.0));
    figures.add_judged("slowest PUT, ms", calls.latency.unwrap().max_ms, AtMost(1000.0));
}
