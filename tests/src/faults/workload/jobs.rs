//! The operator: it erases, drops, reaps and changes TTLs, and takes some of that back.

use std::sync::atomic::Ordering;
use std::time::Duration;

use kv_core::{Reason, Stamp};
use proto::v1::{self, ChangeMethod, DeleteMode, JobState};
use rand::RngExt;
use rand::seq::IndexedRandom;
use tonic::Status;

use super::{Actor, PAUSE, UNDO_WINDOW, ttl_props};
use crate::faults::gateway::CALL_LIMIT;
use crate::faults::history::{Event, Op, Outcome, Place, Quorum, Site};
use crate::faults::kinds::{BUCKETS, Kind};
use crate::faults::machines::AAE;
use crate::{Client, at, now, seconds};

/// By then a job has begun on every clock, and the checker allows for none that is behind.
const AFTER_ANY_START: Duration = Duration::from_millis(1100);
/// In place of a TTL that never changes otherwise.
const MISTAKEN_TTL: (u64, bool) = (4, false);

impl Actor {
    /// Repeats a call that is safe to repeat until some gateway of the main cluster answers it.
    pub(super) async fn insist<T, F: Future<Output = Result<T, Status>>>(
        &mut self,
        call: impl Fn(Client) -> F,
    ) -> T {
        loop {
            let gateway = self.shared.gateways.choose(&mut self.rng).unwrap();
            if gateway.site == Site::Main
                && let Ok(Ok(answer)) =
                    tokio::time::timeout(5 * CALL_LIMIT, call(gateway.client.clone())).await
            {
                return answer;
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    pub(super) async fn await_done(&mut self, job_id: &str) -> v1::Job {
        loop {
            let request = || v1::WaitJobRequest { job_id: job_id.to_owned(), timeout: seconds(2) };
            let job = self
                .insist(|client| async move { client.jobs().wait_job(request()).await })
                .await
                .into_inner();
            if job.state().has_ended() {
                assert_eq!(job.state(), JobState::Done, "P7: {job:?}");
                return job;
            }
        }
    }

    pub(super) async fn run_jobs(mut self, kind: &'static Kind) {
        while self.rest(Duration::from_secs(8)).await {
            let place = Place { bucket_type: kind.name, bucket: BUCKETS[1], key: String::new() };
            let request_id = Some(self.rng.random::<u64>().to_string());
            match self.rng.random_range(0..7) {
                0..3 if kind.ttls.len() > 1 => {
                    let (ttl, no_undo) =
                        (*kind.ttls.choose(&mut self.rng).unwrap(), self.rng.random_bool(0.2));
                    self.set_ttl(kind, ttl, no_undo).await;
                }
                0 if kind.ttls.len() == 1 => {
                    if !self.set_ttl(kind, MISTAKEN_TTL, false).await {
                        self.set_ttl(kind, kind.ttls[0], true).await;
                    }
                }
                0..3 if kind.delete_mode == DeleteMode::Keep => self.reap(kind, request_id).await,
                roll => self.clear(&place, roll >= 5, request_id).await,
            }
        }
    }

    pub(super) fn begin(&self, place: &Place, op: Op) -> usize {
        self.shared.history.record(Event {
            gateway: "job".to_owned(),
            ..self.shared.gateways[0].event(place, op, Quorum::Sloppy)
        })
    }

    pub(super) fn finish(&self, number: usize, op: Op) {
        self.shared.history.amend(number, |event| {
            (event.op, event.ended, event.outcome) = (op, now(), Outcome::Done)
        });
    }

    /// Sees a change through, or says that it has been undone instead.
    async fn undo_or_not(&mut self, job_id: &str) -> bool {
        let share = self.rng.random_range(0.0..1.2f64).sqrt();
        tokio::time::sleep(UNDO_WINDOW.mul_f64(share)).await;
        let roll = self.rng.random_range(0..5);
        let decide = |client: Client| async move {
            let decided = match roll {
                0 => return Ok(None),
                1 => client.try_finalize(job_id).await.map(|finalized| (false, finalized.job_id)),
                _ => client.try_undo(job_id).await.map(|undone| (true, undone.job_id)),
            };
            match decided {
                Err(status) if proto::from_status(&status).reason == Reason::NoUndo => Ok(None),
                decided => decided.map(Some),
            }
        };
        let (is_undone, follower) = self.insist(decide).await.unwrap_or_default();
        for job_id in [job_id, &follower].into_iter().filter(|id| !id.is_empty()) {
            self.await_done(job_id).await;
        }
        is_undone
    }

    async fn clear(&mut self, place: &Place, drops: bool, request_id: Option<String>) {
        // These are surely written before it, and read after it.
        let witnesses =
            [(); 2].map(|()| Place { key: format!("e{}", self.next_value()), ..place.clone() });
        self.visit(&witnesses, true).await;
        let purge: bool = self.rng.random();
        let (number, filter) = (
            self.begin(place, Op::Clear { up_to: Stamp::MAX, is_erase: !drops && !purge }),
            self.shared.gateways[0].bucket(place).filter(),
        );
        let up_to = if drops {
            let (bucket_type, bucket, no_undo) =
                (filter.bucket_type, filter.bucket, self.rng.random_bool(0.2));
            let request = &v1::DropBucketRequest {
                bucket_type,
                bucket,
                request_id,
                no_undo,
                ..Default::default()
            };
            let dropped = self
                .insist(|client| async move { client.buckets().drop_bucket(request.clone()).await })
                .await;
            let acknowledged = now();
            if self.undo_or_not(&dropped.get_ref().job_id).await {
                self.finish(number, Op::Undone { ttl: None });
                return self.visit(&witnesses, false).await;
            }
            acknowledged
        } else {
            // Slow, so that keys are written again and touched while it runs.
            let request = &v1::EraseKeysRequest {
                filter: Some(filter),
                change_method: ChangeMethod::Job.into(),
                rate_limit: Some(2),
                purge,
                request_id,
                ..Default::default()
            };
            let started = self
                .insist(|client| async move { client.folds().erase_keys(request.clone()).await })
                .await;
            tokio::time::sleep(AFTER_ANY_START).await;
            self.visit(&witnesses, true).await;
            let job = self.await_done(&started.get_ref().job_id).await;
            at(job.started_at)
        };
        self.finish(number, Op::Clear { up_to, is_erase: !drops && !purge });
        self.visit(&witnesses, false).await;
    }

    pub(super) async fn visit(&mut self, places: &[Place], writes: bool) {
        let shared = self.shared.clone();
        let gateway = &shared.gateways[self.rng.random_range(0..AAE)];
        for place in places.iter().filter(|_| !shared.is_held.load(Ordering::Relaxed)) {
            // One that fails is in the history as such.
            if writes {
                gateway.put(place, self.next_value(), Quorum::Strict, None, false).await;
            } else {
                gateway.get(place, Quorum::Strict).await.ok();
            }
        }
    }

    async fn reap(&mut self, kind: &Kind, request_id: Option<String>) {
        let filter = Some(self.shared.gateways[0].client.bucket(kind.name, "").filter());
        let request = &v1::ReapTombsRequest {
            filter,
            change_method: ChangeMethod::Job.into(),
            request_id,
            ..Default::default()
        };
        let started = self
            .insist(|client| async move { client.folds().reap_tombs(request.clone()).await })
            .await;
        self.await_done(&started.get_ref().job_id).await;
    }

    /// Says whether it was undone.
    async fn set_ttl(&mut self, kind: &'static Kind, ttl: (u64, bool), no_undo: bool) -> bool {
        let request_id = Some(self.rng.random::<u64>().to_string());
        let (place, op) = (
            Place { bucket_type: kind.name, bucket: "", key: String::new() },
            Op::SetTtl { seconds: ttl.0 },
        );
        let number = self.begin(&place, op.clone());
        let request = &v1::UpdateTypeRequest {
            bucket_type: kind.name.to_owned(),
            props: Some(ttl_props(ttl)),
            allow_short_ttl: true,
            confirm_expiry: Some(u64::MAX),
            request_id,
            no_undo,
            ..Default::default()
        };
        let updated = self
            .insist(|client| async move { client.buckets().update_type(request.clone()).await })
            .await;
        let is_undone = self.undo_or_not(&updated.get_ref().job_id).await;
        self.finish(number, if is_undone { Op::Undone { ttl: Some(ttl.0) } } else { op });
        is_undone
    }
}
