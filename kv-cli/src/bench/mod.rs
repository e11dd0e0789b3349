//! `ebb bench`. Each run has a new bucket of its own, which it drops at the end.

pub mod load;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressStyle};
use kv_core::Reason;
use kv_core::base::limits;
use proto::v1::{self, ChangeMethod};

use self::load::{Load, Measured, noise, scatter};
use crate::client::{Client, ClientArgs};
use crate::exit::bad_input;
use crate::output::{self, Format};
use crate::parse;

const BUCKET_TYPE: &str = "ebb-bench";

#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Workload {
    /// Write new keys
    Put,
    /// Read keys at random
    Get,
    /// Read and rewrite keys at random
    Mixed,
    /// Write new keys that expire after --ttl
    Churn,
    /// Time an erase job, from the call until it is done
    Erase,
    /// Time a reap job likewise
    Reap,
}

#[derive(clap::Args)]
#[command(after_help = "\
It works in a new bucket of the type ebb-bench, and drops that bucket at the end.

Examples:
  ebb bench put --endpoint 127.0.0.1:7700,127.0.0.1:7710,127.0.0.1:7720
  ebb bench mixed --rate 2000 --duration 1m --output json
  ebb bench erase --keys 1000000")]
pub struct Args {
    #[arg(value_enum)]
    workload: Workload,
    /// Further gateways to spread the callers over
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT")]
    also: Vec<String>,
    /// Calls in progress at once
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=4096))]
    callers: u16,
    /// How long the calls go on
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Calls a second, each timed from when it was due [default: as many as are answered]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// The keys that get, mixed, erase and reap load first
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u64).range(1..))]
    keys: u64,
    /// The size of each value
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u64).range(..=limits::VALUE_BYTES as u64))]
    value_bytes: u64,
    /// Objects in each call of put and churn
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=limits::BATCH_REQUESTS as u64))]
    batch: u64,
    /// The share of mixed's calls that read
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u64).range(..=100))]
    read_percent: u64,
    /// The backend TTL of churn
    #[arg(long, default_value = "5s", value_parser = parse::ttl_in_seconds)]
    ttl: prost_types::Duration,
    /// Churn under a sweeper TTL instead
    #[arg(long)]
    sweeper: bool,
}

struct Run {
    args: Args,
    gateways: Vec<Client>,
    bucket: String,
    bar: ProgressBar,
}

impl Args {
    pub async fn run(self, client: &ClientArgs) -> Result<()> {
        if self.duration.is_zero() {
            return Err(bad_input("--duration must be more than zero"));
        }
        let addresses = client.endpoint.iter().chain(&self.also);
        let gateways = addresses
            .map(|address| Client::to(std::slice::from_ref(address), client))
            .collect::<Result<_>>()?;
        let style = ProgressStyle::with_template("{spinner} {msg}: {human_pos} objects")?;
        let (bucket, bar) =
            (format!("{:016x}", rand::random::<u64>()), ProgressBar::no_length().with_style(style));
        let run = Run { args: self, gateways, bucket, bar };
        run.create_type().await?;
        let measured = tokio::select! {
            measured = run.measure() => measured,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
        run.bar.finish_and_clear();
        let dropped = run
            .clean_up()
            .await
            .with_context(|| format!("{BUCKET_TYPE}/{} is left behind", run.bucket));
        match (measured, dropped) {
            (Ok(measured), dropped) => {
                print(run.args.workload, measured, client.output).and(dropped)
            }
            (Err(error), Ok(())) => Err(error),
            (Err(error), Err(left)) => Err(error.context(left.to_string())),
        }
    }
}

impl Run {
    fn gateway(&self, caller: usize) -> &Client {
        &self.gateways[caller % self.gateways.len()]
    }

    async fn create_type(&self) -> Result<()> {
        // A rewrite replaces its key's value, and only the timed job reaps.
        let props = v1::Props {
            allow_mult: Some(false),
            delete_mode: Some(v1::DeleteMode::Keep.into()),
            ..Default::default()
        };
        let request = v1::CreateTypeRequest {
            bucket_type: BUCKET_TYPE.to_owned(),
            props: Some(props),
            ..Default::default()
        };
        match self.gateway(0).call(request).await {
            Err(error) if error.reason != Reason::TypeExists => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn update_bucket(&self, props: v1::Props, reset: &[&str]) -> Result<()> {
        let request = v1::UpdateBucketRequest {
            bucket_type: BUCKET_TYPE.to_owned(),
            bucket: self.bucket.clone(),
            props: Some(props),
            reset: reset.iter().map(ToString::to_string).collect(),
            allow_short_ttl: true,
            no_undo: true,
            ..Default::default()
        };
        Ok(self.gateway(0).call(request).await.map(drop)?)
    }

    async fn clean_up(&self) -> Result<()> {
        let (bucket_type, bucket) = (BUCKET_TYPE.to_owned(), self.bucket.clone());
        let request =
            v1::DropBucketRequest { bucket_type, bucket, no_undo: true, ..Default::default() };
        self.gateway(0).call(request).await?;
        if self.args.workload == Workload::Churn {
            self.update_bucket(
                v1::Props::default(),
                &["sweeper_object_ttl", "backend_object_ttl", "delete_mode"],
            )
            .await?;
        }
        Ok(())
    }

    async fn measure(&self) -> Result<Measured> {
        let Args { workload, keys, batch, duration, read_percent, .. } = self.args;
        match workload {
            Workload::Put => {}
            Workload::Churn => {
                let (ttl, delete_mode) =
                    (Some(self.args.ttl), Some(v1::DeleteMode::Delayed.into()));
                let (sweeper_object_ttl, backend_object_ttl) =
                    if self.args.sweeper { (ttl, None) } else { (None, ttl) };
                self.update_bucket(
                    v1::Props {
                        sweeper_object_ttl,
                        backend_object_ttl,
                        delete_mode,
                        ..Default::default()
                    },
                    &[],
                )
                .await?;
            }
            _ => self.load_keys().await?,
        }
        self.bar.reset();
        self.bar.set_message("measuring");
        let load = Load {
            callers: self.args.callers.into(),
            calls: u64::MAX,
            duration,
            rate: self.args.rate.map(f64::from),
        };
        match workload {
            Workload::Put | Workload::Churn => {
                load.run(async |caller, call| {
                    self.put(caller, call * batch..(call + 1) * batch).await
                })
                .await
            }
            Workload::Get | Workload::Mixed => {
                load.run(async |caller, call| match scatter(call, keys) {
                    key if workload == Workload::Get || scatter(!call, 100) < read_percent => {
                        self.get(caller, key).await
                    }
                    key => self.put(caller, key..key + 1).await,
                })
                .await
            }
            Workload::Erase => self.job(false).await,
            Workload::Reap => {
                self.job(false).await?;
                self.job(true).await
            }
        }
    }

    async fn load_keys(&self) -> Result<()> {
        let (keys, each) =
            (self.args.keys, (limits::MIB as u64 / (self.args.value_bytes + 1)).clamp(1, 500));
        self.bar.set_message("loading");
        let put = async |caller, call: u64| {
            self.put(caller, call * each..keys.min((call + 1) * each)).await
        };
        Load::closed(4, keys.div_ceil(each)).run(put).await.map(drop)
    }

    async fn put(&self, caller: usize, keys: std::ops::Range<u64>) -> Result<u64> {
        let request = |key: u64| v1::PutRequest {
            bucket_type: BUCKET_TYPE.to_owned(),
            bucket: self.bucket.clone(),
            key: key.to_string(),
            value: noise(key, self.args.value_bytes as usize),
            ..Default::default()
        };
        let (gateway, count) = (self.gateway(caller), keys.end - keys.start);
        if count == 1 {
            gateway.call(request(keys.start)).await?;
        } else {
            let results = gateway.batch(&Vec::from_iter(keys.map(request))).await?;
            results.into_iter().try_for_each(|result| result.map(drop))?;
        }
        self.bar.inc(count);
        Ok(count)
    }

    async fn get(&self, caller: usize, key: u64) -> Result<u64> {
        let (bucket_type, bucket) = (BUCKET_TYPE.to_owned(), self.bucket.clone());
        let request =
            v1::GetRequest { bucket_type, bucket, key: key.to_string(), ..Default::default() };
        let found = self.gateway(caller).call(request).await?.found;
        ensure!(found, "key {key} was written and is not found");
        self.bar.inc(1);
        Ok(1)
    }

    async fn job(&self, reaps: bool) -> Result<Measured> {
        let (bucket_type, bucket, client) =
            (BUCKET_TYPE.to_owned(), self.bucket.clone(), self.gateway(0));
        let filter = Some(v1::Filter { bucket_type, bucket, ..Default::default() });
        let (change_method, reason, began) =
            (ChangeMethod::Job.into(), "ebb bench".to_owned(), Instant::now());
        let job_id = if reaps {
            client
                .call(v1::ReapTombsRequest { filter, change_method, reason, ..Default::default() })
                .await?
                .job_id
        } else {
            client
                .call(v1::EraseKeysRequest { filter, change_method, reason, ..Default::default() })
                .await?
                .job_id
        };
        self.bar.finish_and_clear();
        let job = crate::commands::jobs::await_end(client, &job_id, self.args.keys).await?;
        ensure!(job.state() == v1::JobState::Done, "job {job_id} ended before it was done");
        Ok(Measured::of(job.changed, began.elapsed()))
    }
}

fn print(workload: Workload, measured: Measured, format: Format) -> Result<()> {
    if format == Format::Json {
        let mut json = serde_json::to_value(measured)?;
        json["workload"] = serde_json::to_value(workload)?;
        return output::line(json);
    }
    let latencies = measured.latency.into_iter().flat_map(|l| {
        [
            ("p50", l.p50_ms),
            ("p90", l.p90_ms),
            ("p99", l.p99_ms),
            ("p99.9", l.p999_ms),
            ("max", l.max_ms),
        ]
    });
    let totals = [
        ("objects", measured.objects.to_string()),
        ("time", format!("{:.1} s", measured.seconds)),
        ("rate", format!("{:.0}/s", measured.per_second)),
    ];
    output::fields(
        totals.into_iter().chain(latencies.map(|(name, ms)| (name, format!("{ms:.2} ms")))),
    )
}
