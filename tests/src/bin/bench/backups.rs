//! What backups to S3 send, and how long they and restores take.

use ebb_tests::{Cluster, S3Server};
use kv_cli::load::{noise, scatter};
use proto::v1::{self, Props};

use crate::figures::Figures;
use crate::figures::Target::AtMost;
use crate::rig::{KIB, MIB, Rig, timed};

const KEYS: u64 = 1 << 20;

pub async fn a_gibibyte(figures: &mut Figures) {
    let s3 = S3Server::start().await;
    let props = Props { allow_mult: Some(false), ..Props::default() };
    let rig = Rig::on(s3.known_to(Cluster::of(3).with_default_settings()), props).await;
    let (bucket, repository) = (rig.bucket(), || S3Server::REPOSITORY.to_owned());
    rig.load(0..KEYS, KIB).await;
    for backup in ["first", "second"] {
        rig.quiet().await;
        let (before, request) =
            (s3.bytes().await, v1::BackupRequest { directory: repository(), ..Default::default() });
        let job = bucket.client.cluster().backup(request).await.unwrap().into_inner().job_id;
        figures.add(&format!("the {backup} backup, s"), timed(rig.finish(job)).await);
        figures
            .add(&format!("sent by the {backup}, MiB"), (s3.bytes().await - before) as f64 / MIB);
        let change = |number, put: &mut v1::PutRequest| {
            (put.key, put.value) =
                (ebb_tests::key(scatter(number, KEYS) as usize), noise(KEYS + number, KIB))
        };
        rig.load_with(0..KEYS / 100, KIB, change).await;
    }
    figures.judge("sent by the second, MiB", Some("sent by the first, MiB"), AtMost(0.1));

    let request = v1::RestoreRequest {
        source: repository(),
        filter: Some(bucket.filter()),
        to_bucket: "copy".to_owned(),
        ..Default::default()
    };
    let job = bucket.client.backups().restore(request).await.unwrap().into_inner().job_id;
    let restore = async { assert_eq!(rig.finish(job).await, KEYS) };
    figures.add("a restore into the cluster, keys/s", KEYS as f64 / timed(restore).await);
}
