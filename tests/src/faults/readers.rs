//! Feeds on half of the main cluster's types, and their readers, which go from gateway to gateway.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;

use super::gateway::Gateway;
use super::history::{Op, Place, Quorum, Site};
use super::kinds::{BUCKETS, KINDS, Kind};
use crate::now;

const READ_LIMIT: Duration = Duration::from_secs(8);
const REST: Duration = Duration::from_secs(2);

/// They read until this is dropped.
pub struct Readers {
    _tasks: JoinSet<()>,
    pub types: Vec<&'static str>,
    gap: Arc<Mutex<Option<String>>>,
}

impl Readers {
    pub async fn start(seed: u64, mut gateways: Vec<Gateway>) -> Self {
        gateways.retain(|gateway| gateway.site == Site::Main);
        let (mut tasks, gap) = (JoinSet::new(), Arc::<Mutex<_>>::default());
        let mut seeds = StdRng::seed_from_u64(seed);
        let kinds = Vec::from_iter(KINDS.sample(&mut seeds, KINDS.len() / 2));
        for &kind in &kinds {
            gateways[0].client.bucket(kind.name, "").feed(kind.name).await;
            let (gateways, gap) = (gateways.clone(), gap.clone());
            let rng = StdRng::seed_from_u64(seeds.random());
            tasks.spawn(async move {
                let met = read_until_a_gap(kind, gateways, rng).await;
                *gap.lock() = Some(met);
            });
        }
        Self { _tasks: tasks, types: kinds.iter().map(|kind| kind.name).collect(), gap }
    }

    pub fn check(&self) -> Result<(), String> {
        self.gap.lock().clone().map_or(Ok(()), Err)
    }
}

async fn read_until_a_gap(kind: &'static Kind, gateways: Vec<Gateway>, mut rng: StdRng) -> String {
    let mut reader = gateways[0].client.reader(kind.name);
    loop {
        tokio::time::sleep(REST.mul_f64(rng.random())).await;
        let gateway = gateways.choose(&mut rng).unwrap();
        reader.0.client = gateway.client.0.without_retries();
        let Ok(Ok(read)) = tokio::time::timeout(READ_LIMIT, reader.try_read(3)).await else {
            continue;
        };
        if let Some(gap) = read.gap {
            return format!("P14: the feed {} has a gap: {gap:?}", kind.name);
        }
        let has_news = !read.events.is_empty();
        for event in read.events {
            // The calm at the end has buckets of its own, and no history.
            let Some(bucket) = BUCKETS.iter().find(|bucket| **bucket == event.bucket) else {
                continue;
            };
            let (value, cause) = (event.metadata["path"].parse().unwrap(), event.cause());
            let place = Place { bucket_type: kind.name, bucket, key: event.key };
            gateway.record_done(
                &place,
                Op::Reported { value, id: event.id, cause },
                Quorum::Sloppy,
                now(),
            );
        }
        // One that fails is made up for by the next.
        if has_news || rng.random_bool(0.3) {
            tokio::time::timeout(READ_LIMIT, reader.try_ack()).await.ok();
        }
    }
}
