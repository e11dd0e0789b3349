//! The Backups service, and the start of a backup.

use kv_core::base::limits;
use kv_core::cluster::backup::{ledger_at, place_in};
use kv_core::cluster::errand::{Errand, Findings};
use kv_core::cluster::job::{JobQuery, JobSpec, Task};
use kv_core::cluster::place::{Place, WhichLedger};
use kv_core::control::{BackupChange, Command};
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::records::encoding;
use kv_core::{Reason, Result, View, ensure};
use kv_replicas::HasReplicas;
use prost::Message;
use proto::page::{self, Tokens};
use proto::respond;
use proto::v1::{self, backups_server};
use tonic::Request;

use crate::jobs::JobOptions;
use crate::{Gateway, Reply};

fn which_ledger(ledger: &str, without: bool) -> Result<WhichLedger> {
    ensure!(
        ledger.is_empty() || !without,
        InvalidArgument,
        "give ledger or without_ledger, not both"
    );
    Ok(match ledger {
        "" if without => WhichLedger::Without,
        "" => WhichLedger::Own,
        place => WhichLedger::At(ledger_at(&place.parse()?)),
    })
}

fn place_or_repository(view: &View, given: &str) -> Result<Place> {
    let unset =
        || Reason::InvalidArgument.because("name a place, since backup.repository is not set");
    match given {
        "" => view.backup_schedule().map(|it| it.repository.clone()).ok_or_else(unset),
        given => given.parse(),
    }
}

/// Where a restore puts what it takes from a scope.
fn target(from: &Scope, bucket_type: &str, bucket: &str) -> Result<Scope> {
    let bucket_type = if bucket_type.is_empty() { &from.bucket_type } else { bucket_type };
    if bucket.is_empty() {
        return Ok(Scope::new(bucket_type, from.bucket.as_deref()));
    }
    ensure!(
        from.bucket.is_some(),
        InvalidArgument,
        "all buckets of a type can be restored only into a type"
    );
    Scope::requested(bucket_type, bucket, false)
}

impl Gateway {
    pub(crate) async fn start_backup(
        &self,
        request: v1::BackupRequest,
    ) -> Result<v1::BackupResponse> {
        let v1::BackupRequest { directory: given, reason, request_id, ledger } = request;
        let (view, now) = self.node.serving()?;
        let mut place = place_or_repository(&view, &given)?;
        if place.is_in_s3() || view.backup_schedule().is_some_and(|it| it.repository == place) {
            place = place_in(&place, now, self.node.random.number());
        }
        let fingerprint = if ledger.is_empty() {
            encoding::digest(&given)
        } else {
            encoding::digest(&(&given, &ledger))
        };
        let spec = JobOptions { rate_limit: None, reason, request_id }.spec(
            Task::Backup,
            Filter::whole_cluster(),
            now,
        )?;
        let spec = JobSpec {
            fingerprint,
            directory: place.to_string(),
            ledger: which_ledger(&ledger, false)?,
            ..spec
        };
        ensure!(
            !spec.ledger_place()?.is_within(&place),
            InvalidArgument,
            "the erasure ledger must outlast the backup, so it cannot be inside {place}"
        );
        Ok(v1::BackupResponse { job_id: self.start_job(spec).await? })
    }

    pub(crate) async fn backups(
        &self,
        request: v1::ListBackupsRequest,
    ) -> Result<v1::ListBackupsResponse> {
        let (register, tokens) = (self.node.backups().await?, Tokens::of(&"backups"));
        let (view, after) = (self.node.view(), tokens.read(&request.page_token)?);
        let listed = register
            .backups
            .iter()
            .map(|it| ((it.began, it.id.clone()), v1::Backup::new(it, view.backup_schedule())));
        let mut listed = Vec::from_iter(listed.filter(|(place, _)| Some(place) > after.as_ref()));
        listed.sort_by(|a, b| a.0.cmp(&b.0));
        let size = page::size(request.page_size);
        let next_page_token =
            tokens.cut(&mut listed, size, |(_, it)| it.encoded_len(), |(place, _)| place.clone());
        let ledgers = register
            .ledgers
            .keys()
            .filter(|_| next_page_token.is_empty())
            .map(Place::to_string)
            .collect();
        Ok(v1::ListBackupsResponse {
            backups: listed.into_iter().map(|(_, it)| it).collect(),
            ledgers,
            next_page_token,
        })
    }

    /// Also gives the backup that it found. Of the failures, that of a node which has the backup says most.
    async fn look_at_backup(&self, errand: Errand) -> Result<(String, Findings)> {
        let (_, findings) =
            self.node.replicas().run_anywhere(&errand, None).await.map_err(|failures| {
                let errors = failures.into_iter().map(|(_, error)| error);
                let best = errors
                    .min_by_key(|it| !matches!(it.reason, Reason::NoLedger | Reason::UnknownType));
                best.unwrap_or_else(|| Reason::NotReady.because("no storage node is up"))
            })?;
        Ok((findings.places.first().map(Place::to_string).unwrap_or_default(), findings))
    }

    async fn verify(&self, request: v1::VerifyBackupRequest) -> Result<v1::VerifyBackupResponse> {
        let source = place_or_repository(&self.node.serving()?.0, &request.source)?;
        let ledger = which_ledger(&request.ledger, request.without_ledger)?;
        let (place, Findings { counts, .. }) =
            self.look_at_backup(Errand::Verify { source, ledger }).await?;
        Ok(v1::VerifyBackupResponse { place, objects: counts.matched, bytes: counts.bytes })
    }

    async fn prune(&self, request: v1::PruneBackupsRequest) -> Result<v1::PruneBackupsResponse> {
        let v1::PruneBackupsRequest { repository, keep, reason, request_id } = request;
        let (view, now) = self.node.serving()?;
        let directory = place_or_repository(&view, &repository)?.to_string();
        let keep = match proto::time::duration("keep", keep)? {
            Some(keep) => keep,
            None => {
                let own =
                    view.backup_schedule().filter(|it| it.repository.to_string() == directory);
                own.map(|it| it.keep).ok_or_else(|| {
                    Reason::InvalidArgument.because(format!(
                        "{directory} is not backup.repository; say how long to keep its backups"
                    ))
                })?
            }
        };
        let filter = Filter { modified_before: Some(now.minus(keep)), ..Filter::whole_cluster() };
        let spec =
            JobOptions { rate_limit: None, reason, request_id }.spec(Task::Prune, filter, now)?;
        let fingerprint = encoding::digest(&(&directory, keep));
        Ok(v1::PruneBackupsResponse {
            job_id: self.start_job(JobSpec { fingerprint, directory, ..spec }).await?,
        })
    }

    async fn forget(&self, request: v1::ForgetBackupsRequest) -> Result<v1::ForgetBackupsResponse> {
        let v1::ForgetBackupsRequest { place, reason, validate_only } = request;
        limits::check_reason(&reason)?;
        let register = self.node.backups().await?;
        let ledger = register.ledger_meant_by(&place.parse()?)?;
        let backups = register.backups.iter().filter(|it| it.ledger == ledger).count() as u64;
        let response = v1::ForgetBackupsResponse { ledger: ledger.to_string(), backups };
        if !validate_only {
            self.administer(Command::ChangeBackups(BackupChange::Forget { ledger, reason }))
                .await?;
        }
        Ok(response)
    }

    async fn start_restore(&self, request: v1::RestoreRequest) -> Result<v1::RestoreResponse> {
        let asked =
            v1::RestoreRequest { reason: String::new(), rate_limit: None, ..request.clone() };
        let v1::RestoreRequest { source, filter, rate_limit, reason, request_id, .. } = request;
        let ((view, now), filter) = (self.node.serving()?, self.filter(filter)?);
        let (from, ledger) =
            (filter.scope.clone(), which_ledger(&asked.ledger, asked.without_ledger)?);
        let to = target(&from, &asked.to_bucket_type, &asked.to_bucket)?;
        view.catalog.existing(&to.bucket_type)?;
        view.check_writable(&to.bucket_type)?;
        filter.check_for_removal()?;
        let reaches = view.topology.reach(&to.bucket_type);
        let spec = JobOptions { rate_limit, reason, request_id }.spec(
            Task::Restore,
            filter.within(to),
            now,
        )?;
        // It would let a guess at a term be tested, so it is kept only where it is needed.
        let fingerprint =
            spec.request_id.as_ref().map_or(0, |_| encoding::subject(&asked.encode_to_vec()));
        let spec =
            JobSpec { fingerprint, from: Some(from.clone()), ledger: ledger.clone(), ..spec };
        // A repository's latest backup may be another by now.
        let query = JobQuery { request_id: spec.request_id.clone(), ..JobQuery::default() };
        if query.request_id.is_some()
            && let Some(job) = self.node.find_jobs(&query).await?.pop()
        {
            return Ok(v1::RestoreResponse {
                job_id: job.repeated_by(&spec)?.to_string(),
                place: job.spec.directory,
                reaches,
            });
        }
        let source = place_or_repository(&view, &source)?;
        let (place, _) = self.look_at_backup(Errand::Open { source, ledger, scope: from }).await?;
        let job_id = self.start_job(JobSpec { directory: place.clone(), ..spec }).await?;
        Ok(v1::RestoreResponse { job_id, place, reaches })
    }
}

#[tonic::async_trait]
impl backups_server::Backups for Gateway {
    async fn list_backups(
        &self,
        request: Request<v1::ListBackupsRequest>,
    ) -> Reply<v1::ListBackupsResponse> {
        respond(self.backups(request.into_inner()).await)
    }

    async fn verify_backup(
        &self,
        request: Request<v1::VerifyBackupRequest>,
    ) -> Reply<v1::VerifyBackupResponse> {
        respond(self.verify(request.into_inner()).await)
    }

    async fn prune_backups(
        &self,
        request: Request<v1::PruneBackupsRequest>,
    ) -> Reply<v1::PruneBackupsResponse> {
        respond(self.prune(request.into_inner()).await)
    }

    async fn forget_backups(
        &self,
        request: Request<v1::ForgetBackupsRequest>,
    ) -> Reply<v1::ForgetBackupsResponse> {
        respond(self.forget(request.into_inner()).await)
    }

    async fn restore(&self, request: Request<v1::RestoreRequest>) -> Reply<v1::RestoreResponse> {
        respond(self.start_restore(request.into_inner()).await)
    }
}
