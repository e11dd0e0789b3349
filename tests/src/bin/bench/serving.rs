//! etcd and Ebb in turn, under the same generator.

use std::io::Write;

use base64::Engine;
use ebb_tests::key;
use kv_cli::load::{Load, noise, scatter};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::etcd::Etcd;
use crate::figures::Figures;
use crate::figures::Target::{AtLeast, AtMost};
use crate::rig::{CALLERS, KIB, Rig, keeping, timed};

const KEYS: u64 = 100_000;

pub async fn against_etcd(figures: &mut Figures) {
    let (load, etcd) = (Load::closed(CALLERS, KEYS), Etcd::start().await);
    let put = async |caller, call| etcd.put(caller, key(call as usize), noise(call, KIB)).await;
    figures.add_calls("etcd PUT", load.run(put).await.unwrap());
    let get = async |caller, call| etcd.get(caller, key(scatter(call, KEYS) as usize)).await;
    figures.add_calls("etcd GET", load.run(get).await.unwrap());
    etcd.stop().await;

    let rig = Rig::start(keeping()).await;
    let nothing = async |caller: usize, _| {
        let mut health = HealthClient::new(rig.gateways[caller % 3].client.0.clone());
        Ok(health.check(HealthCheckRequest::default()).await.map(|_| 1)?)
    };
    figures.add_calls("call that does nothing", load.run(nothing).await.unwrap());
    figures.add_calls("PUT", rig.puts(load, 0, KIB).await);
    let counted = async { assert_eq!(rig.bucket().stats().await.total_count, KEYS) };
    figures.add("AAE catches up and counts them, s", timed(counted).await);
    figures.add_calls("GET", rig.gets(load, KEYS).await);
    figures.add("BatchPut/s", rig.load(KEYS..2 * KEYS, KIB).await.per_second);
    rig.quiet().await;
    figures.add("import/s", import(&rig).await);
    rig.quiet().await;

    let erase =
        async { assert_eq!(rig.finish(rig.bucket().erase(|_, _| {}).await).await, 3 * KEYS) };
    figures.add("erase/s", (3 * KEYS) as f64 / timed(erase).await);
    rig.quiet().await;
    let reap = async { assert_eq!(rig.finish(rig.bucket().reap().await).await, 3 * KEYS) };
    figures.add("reap/s", (3 * KEYS) as f64 / timed(reap).await);

    for call in ["PUT", "GET"] {
        figures.judge(&format!("{call}/s"), Some(&format!("etcd {call}/s")), AtLeast(1.5));
        figures.judge(
            &format!("{call} p99, ms"),
            Some(&format!("etcd {call} p99, ms")),
            AtMost(1.0),
        );
    }
    for (rate, times) in [("BatchPut/s", 3.0), ("import/s", 3.0), ("erase/s", 4.0), ("reap/s", 4.0)]
    {
        figures.judge(rate, Some("etcd PUT/s"), AtLeast(times));
    }
}

/// Dated rows of a kibibyte.
async fn import(rig: &Rig) -> f64 {
    let mut file = std::io::BufWriter::new(
        std::fs::File::create(rig.cluster.dir().join("rows.jsonl")).unwrap(),
    );
    for row in 0..KEYS {
        let text = base64::engine::general_purpose::STANDARD.encode(noise(row, 735));
        writeln!(file, r#"{{"id":"row{row:06}","at":1700000000,"text":"{text}"}}"#).unwrap();
    }
    file.flush().unwrap();
    let import = async { rig.cluster.ebb("import t/b rows.jsonl --time-field at").await.ok() };
    KEYS as f64 / timed(import).await
}
