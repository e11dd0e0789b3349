//! What holds cost the calls in their bucket.

use ebb_tests::{entry, having, key, text};
use kv_cli::load::Load;
use proto::v1::{self, Props};

use crate::figures::Figures;
use crate::figures::Target::AtLeast;
use crate::rig::{CALLERS, KIB, Rig, timed};

const HOLDS: usize = 1000;
const KEYS: u64 = 50_000;

/// A quarter each by key, prefix, range and term. Each covers some of the keys.
fn narrow(hold: usize, filter: &mut v1::Filter) {
    let first = hold * KEYS as usize / HOLDS;
    match hold % 4 {
        0 => filter.key_list = Some(v1::KeyList { any_of: vec![key(first)] }),
        1 => filter.key_prefix = Some(key(first)[..key(first).len() - 1].to_owned()),
        2 => (filter.start_key, filter.end_key) = (Some(key(first)), Some(key(first + 9))),
        _ => filter.index = Some(having("customer", text(&key(first)))),
    }
}

pub async fn a_thousand(figures: &mut Figures) {
    for (label, holds) in [("no hold", 0), ("1,000 holds", HOLDS)] {
        let (rig, load) = (Rig::start(Props::default()).await, Load::closed(CALLERS, KEYS));
        let place = async {
            let mut jobs = Vec::new();
            for hold in 0..holds {
                let name = hold.to_string();
                let placed = rig.bucket().try_hold(&name, |request, filter| {
                    request.allow_unknown_index = true;
                    narrow(hold, filter);
                });
                jobs.push(placed.await.unwrap().job_id);
            }
            for job in jobs {
                rig.finish(job).await;
            }
        };
        figures.add(&format!("placing {label}, s"), timed(place).await);
        rig.quiet().await;
        let put = async |caller: usize, call: u64| {
            let (bucket, key) = (&rig.gateways[caller % 3], key(call as usize));
            let indexes = vec![entry("customer", text(&key))];
            let request = bucket.put_request(&key, kv_cli::load::noise(call, KIB));
            Ok(bucket
                .client
                .key_value()
                .put(v1::PutRequest { indexes, ..request })
                .await
                .map(|_| 1)?)
        };
        figures.add_calls(&format!("with {label}, PUT"), load.run(put).await.unwrap());
        rig.quiet().await;
        figures.add_calls(&format!("with {label}, GET"), rig.gets(load, KEYS).await);
    }
    for call in ["PUT/s", "GET/s"] {
        let plain = format!("with no hold, {call}");
        figures.judge(&format!("with 1,000 holds, {call}"), Some(&plain), AtLeast(0.95));
    }
}
