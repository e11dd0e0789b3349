//! Clients that use every kind of call, through every gateway, and record what happens.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kv_core::{Reason, Stamp};
use proto::v1::{self, ChangeMethod, DeleteMode, JobState, Props};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tonic::Status;

use super::history::{Basis, Event, History, Op, Outcome, Place, Quorum, Value};
use super::nemesis::World;
use crate::{Bucket, Client, at, entry, eventually, now, number, seconds};

const CALLERS: u64 = 12;
const PAUSE: Duration = Duration::from_millis(150);
/// Shorter than the gateway's own limit, so that some writes go on after their callers gave up.
const CALL_LIMIT: Duration = Duration::from_secs(2);
/// The keys in use move on, so that the old ones lie undisturbed until they are checked.
const KEYS_MOVE_EVERY: Duration = Duration::from_secs(4);
pub const INDEX: &str = "value";
/// Only the second is erased and dropped.
pub const BUCKETS: [&str; 2] = ["kept", "cleared"];

pub struct Kind {
    pub name: &'static str,
    pub allow_mult: bool,
    pub delete_mode: DeleteMode,
    sloppy_quorum: bool,
    /// Those that it changes between, starting with the first; each with whether it is the backend's.
    pub ttls: &'static [(u64, bool)],
}

const PLAIN: Kind = Kind {
    name: "plain",
    allow_mult: true,
    delete_mode: DeleteMode::Immediate,
    sloppy_quorum: true,
    ttls: &[],
};
pub const KINDS: [Kind; 6] = [
    PLAIN,
    Kind {
        name: "single",
        allow_mult: false,
        delete_mode: DeleteMode::Delayed,
        sloppy_quorum: false,
        ..PLAIN
    },
    Kind { name: "keep", delete_mode: DeleteMode::Keep, sloppy_quorum: false, ..PLAIN },
    Kind { name: "records", ttls: &[(3600, false)], ..PLAIN },
    Kind { name: "swept", ttls: &[(12, false), (5, false), (8, true)], ..PLAIN },
    Kind { name: "sessions", allow_mult: false, ttls: &[(10, true), (4, true)], ..PLAIN },
];

pub fn kind_of(name: &str) -> &'static Kind {
    KINDS.iter().find(|kind| kind.name == name).unwrap()
}

fn ttl_props((length, is_backend): (u64, bool)) -> Props {
    let (sweeper, backend) = if is_backend { (0, length) } else { (length, 0) };
    Props {
        sweeper_object_ttl: seconds(sweeper as i64),
        backend_object_ttl: seconds(backend as i64),
        ..Props::default()
    }
}

#[derive(Clone)]
pub struct Gateway {
    pub name: String,
    pub client: Client,
    pub is_peer: bool,
}

impl Gateway {
    pub fn bucket(&self, place: &Place) -> Bucket {
        self.client.bucket(place.bucket_type, place.bucket)
    }

    /// A call that begins now, and whose outcome is not known yet.
    fn event(&self, place: &Place, op: Op, quorum: Quorum) -> Event {
        let (place, gateway) = (place.clone(), self.name.clone());
        Event { place, op, began: now(), ended: now(), outcome: Outcome::Unknown, quorum, gateway }
    }

    /// Records a read, and gives its context.
    pub async fn get(
        &self,
        place: &Place,
        quorum: Quorum,
        history: &History,
    ) -> Result<(Basis, Bytes), Status> {
        let (event, bucket) = (self.event(place, Op::Touch, quorum), self.bucket(place));
        let got = in_time(bucket.try_get(&place.key, |get| get.pr = primaries(quorum))).await?;
        let value = |sibling: &v1::Sibling| {
            (str::from_utf8(&sibling.value).unwrap().parse().unwrap(), at(sibling.last_modified))
        };
        let shown: Vec<(Value, Stamp)> = got.siblings.iter().map(value).collect();
        let basis = Basis { values: shown.iter().map(|(value, _)| *value).collect() };
        history.record(Event {
            op: Op::Get { shown },
            ended: now(),
            outcome: Outcome::Done,
            ..event
        });
        Ok((basis, got.context))
    }
}

fn primaries(quorum: Quorum) -> Option<String> {
    match quorum {
        Quorum::Sloppy => None,
        Quorum::Strict => Some("quorum".to_owned()),
        Quorum::Final => Some("all".to_owned()),
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    tokio::time::timeout(CALL_LIMIT, call)
        .await
        .map_err(|_| Status::deadline_exceeded("no answer"))?
}

struct Shared {
    history: Arc<History>,
    gateways: Vec<Gateway>,
    began: Instant,
    next_value: AtomicU64,
    is_stopping: AtomicBool,
}

pub struct Workload {
    shared: Arc<Shared>,
    actors: JoinSet<()>,
}

impl Workload {
    pub async fn start(seed: u64, world: &World, history: Arc<History>) -> Self {
        let gateways = world.gateways();
        for kind in &KINDS {
            let props = Props {
                allow_mult: Some(kind.allow_mult),
                delete_mode: Some(kind.delete_mode.into()),
                sloppy_quorum: Some(kind.sloppy_quorum),
                ..kind.ttls.first().copied().map(ttl_props).unwrap_or_default()
            };
            let at_peer =
                gateways[0].client.create(kind.name, props).await.via(world.peer.client_at(0));
            eventually!(at_peer.try_get("k", |_| {}).await.is_ok());
            for &(seconds, _) in kind.ttls.iter().take(1) {
                let place = Place { bucket_type: kind.name, bucket: "", key: String::new() };
                let event = gateways[0].event(&place, Op::SetTtl { seconds }, Quorum::Sloppy);
                history.record(Event { outcome: Outcome::Done, ..event });
            }
        }
        let (began, next_value, is_stopping) =
            (Instant::now(), AtomicU64::new(1), AtomicBool::new(false));
        let shared = Arc::new(Shared { history, gateways, began, next_value, is_stopping });
        let (mut actors, mut seeds) = (JoinSet::new(), StdRng::seed_from_u64(seed));
        let mut actor =
            || Actor { shared: shared.clone(), rng: StdRng::seed_from_u64(seeds.random()) };
        for _ in 0..CALLERS {
            actors.spawn(actor().use_keys());
        }
        for kind in &KINDS {
            actors.spawn(actor().run_jobs(kind));
        }
        Self { shared, actors }
    }

    /// Returns when every job that it started is done.
    pub async fn stop(self) {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        self.actors.join_all().await;
    }
}

struct Actor {
    shared: Arc<Shared>,
    rng: StdRng,
}

impl Actor {
    /// Returns whether to go on.
    async fn rest(&mut self, about: Duration) -> bool {
        let until = Instant::now() + about.mul_f64(self.rng.random_range(0.5..1.5));
        let goes_on = || !self.shared.is_stopping.load(Ordering::Relaxed);
        while goes_on() && Instant::now() < until {
            tokio::time::sleep(until.duration_since(Instant::now()).min(PAUSE)).await;
        }
        goes_on()
    }

    /// The event is recorded first, so that the history has it however the run ends.
    async fn write(&self, event: Event, call: impl Future<Output = Result<bool, Status>>) {
        let number = self.shared.history.record(event);
        let outcome = match in_time(call).await {
            Ok(true) => Outcome::Done,
            Err(status)
                if !status.message().contains("nothing was written")
                    && proto::from_status(&status).reason != Reason::Unreachable =>
            {
                Outcome::Unknown
            }
            _ => Outcome::Refused,
        };
        self.shared.history.amend(number, |event| (event.ended, event.outcome) = (now(), outcome));
    }

    async fn use_keys(mut self) {
        while self.rest(PAUSE).await {
            let (rng, shared) = (&mut self.rng, self.shared.clone());
            let (kind, gateway) =
                (KINDS.choose(rng).unwrap(), shared.gateways.choose(rng).unwrap());
            let group = shared.began.elapsed().as_secs() / KEYS_MOVE_EVERY.as_secs()
                + rng.random_range(0..3);
            let key = format!("k{group:04}-{}", rng.random_range(0..3));
            let place = Place { bucket_type: kind.name, bucket: BUCKETS.choose(rng).unwrap(), key };
            let quorum =
                if !gateway.is_peer && rng.random() { Quorum::Strict } else { Quorum::Sloppy };
            match rng.random_range(0..20) {
                0..5 => self.put(gateway, &place, quorum, None).await,
                5 => self.delete(gateway, &place, quorum, None).await,
                6 | 7 if kind.ttls.len() > 1 => self.touch(gateway, &place).await,
                8 => self.query(gateway, &place).await,
                roll => match (gateway.get(&place, quorum, &shared.history).await, roll) {
                    (Ok(read), 9..12) => self.put(gateway, &place, quorum, Some(read)).await,
                    (Ok(read), 12..15) => self.delete(gateway, &place, quorum, Some(read)).await,
                    _ => {}
                },
            }
        }
    }

    async fn put(
        &mut self,
        gateway: &Gateway,
        place: &Place,
        quorum: Quorum,
        read: Option<(Basis, Bytes)>,
    ) {
        let (value, is_conditional) =
            (self.shared.next_value.fetch_add(1, Ordering::Relaxed), self.rng.random_bool(0.25));
        let ((over, context), bucket) = (read.unzip(), gateway.bucket(place));
        let context = context.unwrap_or_default();
        let request = v1::PutRequest {
            indexes: vec![entry(INDEX, number(value.cast_signed()))],
            if_none_match: is_conditional && context.is_empty(),
            if_not_modified: is_conditional && !context.is_empty(),
            pw: primaries(quorum),
            context,
            ..bucket.put_request(&place.key, value.to_string())
        };
        let call = async { gateway.client.key_value().put(request).await.map(|_| true) };
        self.write(gateway.event(place, Op::Put { value, over }, quorum), call).await;
    }

    async fn delete(
        &self,
        gateway: &Gateway,
        place: &Place,
        quorum: Quorum,
        read: Option<(Basis, Bytes)>,
    ) {
        let (over, context) = read.filter(|(_, context)| !context.is_empty()).unzip();
        let request = v1::DeleteRequest {
            context: context.unwrap_or_default(),
            pw: primaries(quorum),
            ..gateway.bucket(place).delete_request(&place.key)
        };
        let call = async { gateway.client.key_value().delete(request).await.map(|_| true) };
        self.write(gateway.event(place, Op::Delete { over }, quorum), call).await;
    }

    async fn touch(&self, gateway: &Gateway, place: &Place) {
        let (bucket_type, bucket) = (place.bucket_type.to_owned(), place.bucket.to_owned());
        let request = v1::TouchRequest { bucket_type, bucket, key: place.key.clone() };
        let call = async { Ok(gateway.client.key_value().touch(request).await?.get_ref().found) };
        self.write(gateway.event(place, Op::Touch, Quorum::Sloppy), call).await;
    }

    async fn query(&self, gateway: &Gateway, place: &Place) {
        let recent = self.shared.next_value.load(Ordering::Relaxed).saturating_sub(1000);
        let request = v1::QueryRequest {
            from: number(recent.cast_signed()),
            ..gateway.bucket(place).query_request(INDEX)
        };
        let asked = gateway.event(place, Op::Touch, Quorum::Sloppy);
        let Ok(page) = in_time(gateway.client.key_value().query(request)).await else { return };
        for found in page.into_inner().matches {
            let (op, place) =
                (Op::Listed { value: value_of(&found) }, Place { key: found.key, ..place.clone() });
            self.shared.history.record(Event {
                place,
                op,
                ended: now(),
                outcome: Outcome::Done,
                ..asked.clone()
            });
        }
    }

    /// Repeats a call that is safe to repeat until some gateway of the main cluster answers it.
    async fn insist<T, F: Future<Output = Result<T, Status>>>(
        &mut self,
        call: impl Fn(Client) -> F,
    ) -> T {
        loop {
            let gateway = self.shared.gateways.choose(&mut self.rng).unwrap();
            if !gateway.is_peer
                && let Ok(Ok(answer)) =
                    tokio::time::timeout(5 * CALL_LIMIT, call(gateway.client.clone())).await
            {
                return answer;
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn await_done(&mut self, job_id: &str) -> v1::Job {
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

    async fn run_jobs(mut self, kind: &'static Kind) {
        while self.rest(Duration::from_secs(8)).await {
            let place = Place { bucket_type: kind.name, bucket: BUCKETS[1], key: String::new() };
            let request_id = Some(self.rng.random::<u64>().to_string());
            match self.rng.random_range(0..6) {
                0..3 if kind.ttls.len() > 1 => self.set_ttl(kind, request_id).await,
                0..3 if kind.delete_mode == DeleteMode::Keep => self.reap(kind, request_id).await,
                roll => self.clear(&place, roll == 5, request_id).await,
            }
        }
    }

    fn begin(&self, place: &Place, op: Op) -> usize {
        self.shared.history.record(Event {
            gateway: "job".to_owned(),
            ..self.shared.gateways[0].event(place, op, Quorum::Sloppy)
        })
    }

    fn finish(&self, number: usize, op: Op) {
        self.shared.history.amend(number, |event| {
            (event.op, event.ended, event.outcome) = (op, now(), Outcome::Done)
        });
    }

    async fn clear(&mut self, place: &Place, drops: bool, request_id: Option<String>) {
        let (number, filter) = (
            self.begin(place, Op::Clear { up_to: Stamp::MAX }),
            self.shared.gateways[0].bucket(place).filter(),
        );
        let up_to = if drops {
            let (bucket_type, bucket) = (filter.bucket_type, filter.bucket);
            let request =
                &v1::DropBucketRequest { bucket_type, bucket, request_id, ..Default::default() };
            let dropped = self
                .insist(|client| async move { client.buckets().drop_bucket(request.clone()).await })
                .await;
            let acknowledged = now();
            self.await_done(&dropped.get_ref().job_id).await;
            acknowledged
        } else {
            // Slow, so that keys are written again while it runs.
            let request = &v1::EraseKeysRequest {
                filter: Some(filter),
                change_method: ChangeMethod::Job.into(),
                rate_limit: Some(5),
                request_id,
                ..Default::default()
            };
            let started = self
                .insist(|client| async move { client.folds().erase_keys(request.clone()).await })
                .await;
            at(self.await_done(&started.get_ref().job_id).await.started_at)
        };
        self.finish(number, Op::Clear { up_to });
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

    async fn set_ttl(&mut self, kind: &'static Kind, request_id: Option<String>) {
        let ttl = *kind.ttls.choose(&mut self.rng).unwrap();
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
            ..Default::default()
        };
        let updated = self
            .insist(|client| async move { client.buckets().update_type(request.clone()).await })
            .await;
        self.await_done(&updated.get_ref().job_id).await;
        self.finish(number, op);
    }
}

pub fn value_of(found: &v1::Match) -> Value {
    match found.term.as_ref().and_then(|term| term.kind.as_ref()) {
        Some(v1::term::Kind::Number(value)) => value.cast_unsigned(),
        other => panic!("an index has the term {other:?}"),
    }
}
