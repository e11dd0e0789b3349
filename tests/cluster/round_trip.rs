//! Random buckets come through export and import as they were. The cases are seeded.

use ebb_tests::*;
use proto::v1::{self, Props};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::*;

const CASES: u64 = 24;
/// Each is far longer than the test takes.
const TTLS: [i64; 4] = [0, 2 * DAY, 30 * DAY, 3000 * DAY];
const LETTERS: [&str; 12] =
    ["a", "B", "7", " ", "\n", "\r", "\"", "\\", "/", "é", "\u{fffd}", "\u{1f30a}"];

fn word(rng: &mut StdRng) -> String {
    (0..rng.random_range(1..6)).map(|_| *LETTERS.choose(rng).unwrap()).collect()
}

fn props(rng: &mut StdRng, ttl: i64, allow_mult: bool) -> Props {
    Props {
        allow_mult: Some(allow_mult),
        ..[Ttl::Sweeper, Ttl::Backend].choose(rng).unwrap().of(ttl)
    }
}

async fn fill(bucket: &Bucket, rng: &mut StdRng, ttl: i64) {
    let keys: Vec<_> = (0..12).map(|_| word(rng)).collect();
    for _ in 0..30 {
        let key = keys.choose(rng).unwrap();
        let value = match rng.random() {
            true => word(rng).into_bytes(),
            false => (0..rng.random_range(0..9)).map(|_| rng.random::<u8>()).collect(),
        };
        let mut put = v1::PutRequest {
            content_type: if rng.random() { word(rng) } else { String::new() },
            metadata: (0..rng.random_range(0..3)).map(|_| (word(rng), word(rng))).collect(),
            indexes: vec![
                entry(&word(rng), text(&word(rng))),
                entry(&word(rng), number(rng.random())),
            ],
            ttl: seconds(rng.random_range(DAY..=ttl.max(2 * DAY))).filter(|_| rng.random()),
            ..bucket.put_request(key, value)
        };
        if rng.random() {
            aged(&mut put, rng.random_range(0..DAY / 2));
        }
        bucket.client.key_value().put(put).await.unwrap();
        match rng.random_range(0..8) {
            0 => bucket.delete(key).await,
            1 => drop(bucket.touch(key).await),
            _ => {}
        }
    }
}

/// Each value with its key, in an order that their dates play no part in.
async fn contents(bucket: &Bucket) -> Vec<(String, v1::Sibling)> {
    let mut all = Vec::new();
    for key in bucket.keys().await {
        // What is kept is the deadline, whichever TTL sets it.
        let siblings = bucket.get(&key).await.siblings.into_iter();
        all.extend(siblings.map(|it| (key.clone(), v1::Sibling { ttl: None, ..it })));
    }
    all.sort_by_key(|(key, sibling)| (key.clone(), format!("{:?}", sibling.indexes)));
    all
}

/// Returns how many values were kept, and how many were refused.
async fn case(cluster: &Cluster, seed: u64) -> (usize, usize) {
    let (rng, client) = (&mut StdRng::seed_from_u64(seed), cluster.client());
    let ([first, last, target], allow_mult) =
        ([(); 3].map(|()| *TTLS.choose(rng).unwrap()), rng.random());
    let from = client.create(&format!("from{seed}"), props(rng, first, allow_mult)).await;
    let keeps_siblings = allow_mult || rng.random();
    let to = client.create(&format!("to{seed}"), props(rng, target, keeps_siblings)).await;
    fill(&from, rng, first).await;
    from.sibling("").update(props(rng, last, allow_mult)).await;

    // A value with no deadline gets the bucket's. One with a later deadline than that is refused.
    let mut expected = contents(&from).await;
    let exported = expected.len();
    expected.retain_mut(|(_, sibling)| {
        let latest = at(sibling.last_modified).plus(Duration::from_secs(target.unsigned_abs()));
        sibling.expires_at =
            sibling.expires_at.or(proto::time::timestamp(latest).filter(|_| target > 0));
        target == 0 || at(sibling.expires_at) <= latest
    });
    let (file, refused) =
        (cluster.ebb(&format!("export from{seed}/b")).await.ok(), exported - expected.len());
    for stored in [expected.len(), 0] {
        let command = format!("import to{seed}/b - --output json");
        let said = cluster.ebb_with_input(&command, file.as_bytes()).await;
        let totals: serde_json::Value = serde_json::from_str(&said.stdout).unwrap();
        assert!(totals["stored"] == stored && totals["bad"] == refused, "seed {seed}: {said:?}");
        assert_eq!(said.code, if refused > 0 { 2 } else { 0 });
        assert_eq!(contents(&to).await, expected, "seed {seed}");
    }
    // Importing it into its own bucket changes nothing.
    let before = contents(&from).await;
    cluster.ebb_with_input(&format!("import from{seed}/b -"), file.as_bytes()).await.ok();
    assert_eq!(contents(&from).await, before, "seed {seed}");
    (expected.len(), refused)
}

#[tokio::test]
async fn every_value_keeps_its_content_date_and_deadline_or_is_refused() {
    let cluster = Cluster::of(1).start().await;
    let cases = futures::future::join_all((0..CASES).map(|seed| case(&cluster, seed))).await;
    let (kept, refused): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    assert!(
        kept.iter().sum::<usize>() > 200 && refused.iter().sum::<usize>() > 0,
        "{kept:?}, {refused:?}"
    );
}
