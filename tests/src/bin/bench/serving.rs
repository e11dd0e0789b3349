//! etcd and Ebb in turn, under the same generator.

use std::io::Write;
use std::time::Instant;

use base64::Engine;
use ebb_tests::{key, seconds};
use kv_cli::load::{Load, Measured, noise, scatter};
use proto::v1::Props;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::etcd::Etcd;
use crate::figures::Figures;
use crate::figures::Target::{AtLeast, AtMost};
use crate::rig::{CALLERS, KIB, Rig, keeping, timed};

const KEYS: u64 = 100_000;

async fn over(objects: u64, work: impl Future) -> Measured {
    let began = Instant::now();
    work.await;
    Measured::of(objects, began.elapsed())
}

/// Both stores as they come, with fsync; and then both without.
pub async fn against_etcd(figures: &mut Figures) {
    let load = Load::closed(CALLERS, KEYS);
    for (sync, put) in [(true, "PUT with fsync"), (false, "PUT")] {
        let etcd = Etcd::start(sync).await;
        let call =
            async |caller, call| etcd.put(caller, key(call as usize), noise(call, KIB)).await;
        figures
            .add_work(&format!("etcd {put}"), etcd.pids(), async { load.run(call).await.unwrap() })
            .await;
        if sync {
            let get =
                async |caller, call| etcd.get(caller, key(scatter(call, KEYS) as usize)).await;
            figures.add_work("etcd GET", etcd.pids(), async { load.run(get).await.unwrap() }).await;
        }
        etcd.stop().await;

        let rig = Rig::start(Props { sync: Some(sync), ..keeping() }).await;
        figures.add_work(put, rig.pids(), rig.puts(load, 0, KIB)).await;
        figures.judge(&format!("{put}/s"), Some(&format!("etcd {put}/s")), AtLeast(2.0));
        figures.judge(&format!("{put} p99, ms"), Some(&format!("etcd {put} p99, ms")), AtMost(1.0));
        match sync {
            true => figures.add_work("GET", rig.pids(), rig.gets(load, KEYS)).await,
            false => in_bulk(figures, rig).await,
        }
    }
    figures.judge("GET/s", Some("etcd GET/s"), AtLeast(2.5));

    let rig = Rig::start(Props { backend_object_ttl: seconds(3600), ..Props::default() }).await;
    rig.load(0..KEYS, KIB).await;
    rig.quiet().await;
    let touch = async |caller: usize, call| {
        let key = key(scatter(call, KEYS) as usize);
        Ok(rig.gateways[caller % 3].try_get(&key, |get| get.touch = true).await?.found.into())
    };
    figures.add_work("GET with touch", rig.pids(), async { load.run(touch).await.unwrap() }).await;
    figures.judge("GET with touch/s", Some("PUT/s"), AtLeast(1.0));
    let nothing = async |caller: usize, _| {
        let mut health = HealthClient::new(rig.gateways[caller % 3].client.0.channel());
        Ok(health.check(HealthCheckRequest::default()).await.map(|_| 1)?)
    };
    figures
        .add_work("call that does nothing", rig.pids(), async { load.run(nothing).await.unwrap() })
        .await;
}

/// The rig has its first keys already.
async fn in_bulk(figures: &mut Figures, mut rig: Rig) {
    const ALL: u64 = 3 * KEYS;
    let batches = async { Measured { latency: None, ..rig.load(KEYS..2 * KEYS, KIB).await } };
    figures.add_work("BatchPut", rig.pids(), batches).await;
    write_rows(&rig);
    let import = async { rig.cluster.ebb("import t/b rows.jsonl --time-field at").await.ok() };
    figures.add_work("import", rig.pids(), over(KEYS, import)).await;
    let counted = async { assert_eq!(rig.bucket().stats().await.total_count, ALL) };
    figures.add("AAE counts them, s", timed(counted).await);

    rig.lose("vnode").await;
    figures.add_work("refill", rig.pids(), over(ALL, rig.cluster.await_views())).await;
    let erase = async { assert_eq!(rig.finish(rig.bucket().erase(|_, _| {}).await).await, ALL) };
    figures.add_work("erase", rig.pids(), over(ALL, erase)).await;
    rig.bucket().client.await_settled().await;
    let reap = async { assert_eq!(rig.finish(rig.bucket().reap().await).await, ALL) };
    figures.add_work("reap", rig.pids(), over(ALL, reap)).await;

    for (rate, times) in [("BatchPut/s", 4.0), ("import/s", 4.0), ("erase/s", 6.0), ("reap/s", 6.0)]
    {
        figures.judge(rate, Some("etcd PUT/s"), AtLeast(times));
    }
    figures.judge("refill/s", Some("BatchPut/s"), AtLeast(5.0));
}

/// Dated rows of a kibibyte.
fn write_rows(rig: &Rig) {
    let mut file = std::io::BufWriter::new(
        std::fs::File::create(rig.cluster.dir().join("rows.jsonl")).unwrap(),
    );
    for row in 0..KEYS {
        let text = base64::engine::general_purpose::STANDARD.encode(noise(row, 735));
        writeln!(file, r#"{{"id":"row{row:06}","at":1700000000,"text":"{text}"}}"#).unwrap();
    }
    file.flush().unwrap();
}
