//! Three nodes with default settings, and the loads that are put on them.

use std::ops::Range;
use std::time::{Duration, Instant};

use ebb_tests::{Bucket, Builder, Cluster, Process, key};
use kv_cli::load::{Load, Measured, noise, scatter};
use proto::v1::{self, DeleteMode, Props, PutRequest};

pub const CALLERS: usize = 32;
pub const KIB: usize = 1024;
pub const MIB: f64 = (1 << 20) as f64;
const BATCH: u64 = 500;

pub struct Rig {
    pub cluster: Cluster,
    /// One bucket, through each gateway.
    pub gateways: [Bucket; 3],
}

/// Only a reap that is asked for takes its tombstones.
pub fn keeping() -> Props {
    Props { delete_mode: Some(DeleteMode::Keep.into()), ..Props::default() }
}

pub async fn timed(work: impl Future) -> f64 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_secs_f64()
}

impl Rig {
    pub async fn start(props: Props) -> Self {
        Self::start_with(props, &[]).await
    }

    pub async fn start_with(props: Props, settings: &[(&str, &str)]) -> Self {
        let builder = Cluster::of(3).with_default_settings();
        Self::on(settings.iter().fold(builder, |it, (key, value)| it.set(key, value)), props).await
    }

    pub async fn on(builder: Builder, props: Props) -> Self {
        let cluster = builder.start().await;
        let bucket =
            cluster.client().create("t", Props { sync: props.sync.or(Some(false)), ..props }).await;
        Self { gateways: [0, 1, 2].map(|node| bucket.via(cluster.client_at(node))), cluster }
    }

    pub fn bucket(&self) -> &Bucket {
        &self.gateways[0]
    }

    fn request(&self, number: u64, bytes: usize) -> PutRequest {
        PutRequest {
            value: noise(number, bytes),
            ..self.bucket().put_request(&key(number as usize), "")
        }
    }

    pub async fn put(&self, caller: usize, number: u64, bytes: usize) -> anyhow::Result<u64> {
        self.gateways[caller % 3].client.key_value().put(self.request(number, bytes)).await?;
        Ok(1)
    }

    /// Single calls, for new keys from `first` on.
    pub async fn puts(&self, load: Load, first: u64, bytes: usize) -> Measured {
        load.run(async |caller, call| self.put(caller, first + call, bytes).await).await.unwrap()
    }

    pub async fn gets(&self, load: Load, keys: u64) -> Measured {
        let get = async |caller: usize, call| {
            Ok(self.gateways[caller % 3].get(&key(scatter(call, keys) as usize)).await.found.into())
        };
        load.run(get).await.unwrap()
    }

    pub async fn load(&self, keys: Range<u64>, bytes: usize) -> Measured {
        self.load_with(keys, bytes, |_, _| {}).await
    }

    pub async fn load_with(
        &self,
        keys: Range<u64>,
        bytes: usize,
        edit: impl Fn(u64, &mut PutRequest),
    ) -> Measured {
        let request = |number| {
            let mut request = self.request(number, bytes);
            edit(number, &mut request);
            request
        };
        let put = async |caller: usize, call| {
            let requests =
                (keys.start + call * BATCH..keys.end).take(BATCH as usize).map(request).collect();
            let done = self.gateways[caller % 3]
                .client
                .key_value()
                .batch_put(v1::BatchPutRequest { requests })
                .await?;
            let results = done.into_inner().results;
            for item in &results {
                anyhow::ensure!(
                    matches!(item.result, Some(v1::batch_put_result::Result::Response(_))),
                    "{item:?}"
                );
            }
            Ok(results.len() as u64)
        };
        Load::closed(3, (keys.end - keys.start).div_ceil(BATCH)).run(put).await.unwrap()
    }

    /// Waits for a job however long it takes, and gives the number of keys that it changed.
    pub async fn finish(&self, job_id: String) -> u64 {
        let request = v1::WaitJobRequest { job_id, timeout: None };
        let job = self.bucket().client.jobs().wait_job(request).await.unwrap().into_inner();
        assert_eq!(job.state(), v1::JobState::Done);
        job.changed
    }

    pub fn pids(&self) -> Vec<u32> {
        self.cluster.nodes.iter().map(Process::pid).collect()
    }

    /// Restarts the third node without one of its stores, and returns when it serves.
    pub async fn lose(&mut self, store: &str) {
        self.cluster.kill(&[2]).await;
        self.cluster[2].wipe(store);
        self.cluster.start(&[2]).await;
    }

    pub fn highest(&self, figure: impl Fn(&Process) -> u64) -> f64 {
        self.cluster.nodes.iter().map(figure).max().unwrap() as f64
    }

    /// The largest share of a core that a node uses over some time.
    pub async fn processor_share(&self, over: Duration) -> f64 {
        let used = || self.cluster.nodes.iter().map(Process::processor_time).collect::<Vec<_>>();
        let before = used();
        tokio::time::sleep(over).await;
        used()
            .into_iter()
            .zip(before)
            .map(|(after, before)| after - before)
            .max()
            .unwrap()
            .div_duration_f64(over)
    }

    /// Waits until compactions and the AAE stores have finished what a load left them.
    pub async fn quiet(&self) {
        while self.processor_share(Duration::from_secs(1)).await > 0.1 {}
    }
}
