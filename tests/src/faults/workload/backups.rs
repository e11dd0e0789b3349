//! The operator who takes backups, purges what they hold, and restores from them.
//!
//! It has a type of its own, and judges its own reads: what was acknowledged before a backup comes
//! back from it, unless it has been purged since.

use std::collections::BTreeSet;
use std::time::Duration;

use proto::v1::{self, ChangeMethod, DeleteMode, Props};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::Actor;
use crate::faults::gateway::CALL_LIMIT;
use crate::faults::machines::AAE;
use crate::{Bucket, Client, entry, having, seconds, text};

const TYPE: &str = "archive";
const INDEX: &str = "owner";
const KEYS_IN_ROUND: usize = 6;

/// What any restore of the latest backup must give.
#[derive(Clone, Debug, Default)]
pub struct Archive {
    /// The latest backup, which is older than the last purge.
    pub place: String,
    kept: BTreeSet<String>,
    purged: BTreeSet<String>,
}

fn bucket(client: &Client) -> Bucket {
    client.bucket(TYPE, "b")
}

fn quorum() -> Option<String> {
    Some("quorum".to_owned())
}

async fn read(client: Client, key: &str) -> Result<Vec<String>, tonic::Status> {
    let got = bucket(&client).try_get(key, |get| get.pr = quorum()).await?;
    Ok(crate::values(&got.siblings))
}

impl Archive {
    pub(super) async fn create_type(client: &Client) {
        client
            .create(
                TYPE,
                Props { delete_mode: Some(DeleteMode::Immediate.into()), ..Props::default() },
            )
            .await;
    }

    fn expected(&self) -> impl Iterator<Item = (&String, Vec<String>)> {
        let kept = self.kept.iter().map(|key| (key, vec![key.clone()]));
        kept.chain(self.purged.iter().map(|key| (key, Vec::new())))
    }

    /// The outer error is a read that failed.
    pub async fn check(&self, client: &Client) -> Result<Result<(), String>, tonic::Status> {
        for (key, expected) in self.expected() {
            let found = read(client.clone(), key).await?;
            if found != expected {
                return Ok(Err(format!("P13: {key} has {found:?}, and not {expected:?}")));
            }
        }
        Ok(Ok(()))
    }
}

impl Actor {
    pub(super) async fn back_up_and_restore(mut self, repositories: Vec<String>) {
        let mut archive = Archive::default();
        for round in 0.. {
            if !self.rest(Duration::from_secs(3)).await {
                break;
            }
            let (prefix, owner) = (format!("r{round}-"), format!("owner of {round}"));
            let (kept, purged) = self.write_round(&prefix, &owner).await;
            let repository = repositories.choose(&mut self.rng).unwrap().clone();
            archive.place = self.back_up(&repository, round).await;
            archive.kept.extend(kept.iter().cloned());
            self.erase(|filter| filter.key_prefix = Some(prefix.clone()), false, true).await;

            // The purge comes before the restore, or races it.
            let waits = self.rng.random();
            let purge = |filter: &mut v1::Filter| filter.index = Some(having(INDEX, text(&owner)));
            let mut jobs = Vec::new();
            if waits {
                self.erase(purge, true, true).await;
            }
            jobs.push(self.restore(&archive.place, &prefix).await);
            if !waits {
                let pause = Duration::from_millis(self.rng.random_range(0..1500));
                tokio::time::sleep(pause).await;
                jobs.push(self.erase(purge, true, false).await);
            }
            for job in jobs {
                self.await_done(&job).await;
            }
            archive.purged.extend(purged.iter().cloned());
            let this_round = &Archive { kept, purged, ..Archive::default() };
            let checked =
                self.insist(|client| async move { this_round.check(&client).await }).await;
            checked.unwrap_or_else(|violation| panic!("after a restore: {violation}"));
            *self.shared.archive.lock() = archive.clone();
        }
    }

    /// Each key is written once, since a late repeat would be a new write. One whose Put fails is not
    /// judged.
    async fn write_round(
        &mut self,
        prefix: &str,
        owner: &str,
    ) -> (BTreeSet<String>, BTreeSet<String>) {
        let (mut kept, mut owned) = (BTreeSet::new(), BTreeSet::new());
        for number in 0..KEYS_IN_ROUND {
            let (key, is_owned) = (format!("{prefix}{number}"), number % 2 == 0);
            let bucket = bucket(&self.shared.gateways[self.rng.random_range(0..AAE)].client);
            let put = v1::PutRequest {
                indexes: vec![entry(INDEX, text(if is_owned { owner } else { "another" }))],
                pw: quorum(),
                sync: Some(true),
                ..bucket.put_request(&key, &key)
            };
            if let Ok(Ok(_)) =
                tokio::time::timeout(CALL_LIMIT, bucket.client.key_value().put(put)).await
            {
                if is_owned { &mut owned } else { &mut kept }.insert(key);
            }
        }
        (kept, owned)
    }

    fn request_id(&mut self) -> Option<String> {
        Some(self.rng.random::<u64>().to_string())
    }

    /// A prune runs beside it, and leaves only what it must.
    async fn back_up(&mut self, repository: &str, round: u32) -> String {
        let directory = if repository.starts_with("s3:") {
            repository.to_owned()
        } else {
            format!("{repository}/{round}")
        };
        let request =
            &v1::BackupRequest { directory, request_id: self.request_id(), ..Default::default() };
        let backup = self
            .insist(|client| async move { client.cluster().backup(request.clone()).await })
            .await;
        tokio::time::sleep(Duration::from_millis(self.rng.random_range(0..2000))).await;
        let (repository, keep, request_id) = (repository.to_owned(), seconds(0), self.request_id());
        let request =
            &v1::PruneBackupsRequest { repository, keep, request_id, ..Default::default() };
        let prune = self
            .insist(|client| async move { client.backups().prune_backups(request.clone()).await })
            .await;
        self.await_done(&prune.get_ref().job_id).await;
        self.await_done(&backup.get_ref().job_id).await.directory
    }

    async fn erase(
        &mut self,
        narrow: impl Fn(&mut v1::Filter),
        purge: bool,
        waits: bool,
    ) -> String {
        let mut filter = bucket(&self.shared.gateways[0].client).filter();
        narrow(&mut filter);
        let request = &v1::EraseKeysRequest {
            filter: Some(filter),
            change_method: ChangeMethod::Job.into(),
            purge,
            allow_unknown_index: true,
            request_id: self.request_id(),
            ..Default::default()
        };
        let started = self
            .insist(|client| async move { client.folds().erase_keys(request.clone()).await })
            .await;
        if waits {
            self.await_done(&started.get_ref().job_id).await;
        }
        started.into_inner().job_id
    }

    async fn restore(&mut self, source: &str, prefix: &str) -> String {
        let filter = v1::Filter {
            key_prefix: Some(prefix.to_owned()),
            ..bucket(&self.shared.gateways[0].client).filter()
        };
        let request = &v1::RestoreRequest {
            source: source.to_owned(),
            filter: Some(filter),
            rate_limit: Some(4),
            request_id: self.request_id(),
            ..Default::default()
        };
        let start = |client: Client| async move {
            match client.backups().restore(request.clone()).await {
                Err(status) if status.code() == tonic::Code::FailedPrecondition => Ok(Err(status)),
                started => started.map(Ok),
            }
        };
        self.insist(start).await.expect("P13: a restore is refused").into_inner().job_id
    }
}
