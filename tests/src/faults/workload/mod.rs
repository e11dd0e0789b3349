//! Clients that use every kind of call, through every gateway, and record what happens.

mod backups;
mod holds;
mod jobs;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use kv_core::Stamp;
use proto::v1::{self, ChangeMethod, Props};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::Instant;

pub use self::backups::Archive;
use super::gateway::{CALL_LIMIT, Gateway, Read};
use super::history::{History, Op, Place, Quorum, Site, Value};
use super::kinds::{BUCKETS, KINDS, Kind};
use super::machines::AAE;
use crate::{eventually, now, seconds};

const CALLERS: u64 = 12;
const PAUSE: Duration = Duration::from_millis(150);
const VOLLEY: Duration = Duration::from_millis(50);

/// Short, so that undos race its end.
const UNDO_WINDOW: Duration = Duration::from_secs(10);

/// How hard the clients work.
#[derive(Clone, Copy)]
pub struct Pace {
    /// Stretches every rest.
    slowdown: u32,
    /// Calls begin in the first [`VOLLEY`] of each of these, so that even a few of them collide.
    beat: Duration,
    keys_in_group: u32,
    /// The keys in use move on, so that the old ones lie undisturbed until they are checked.
    keys_move_every: Duration,
    /// A fold costs as much as hundreds of other calls.
    fold_rest: Duration,
}

impl Pace {
    pub const STEADY: Self = Self {
        slowdown: 1,
        beat: VOLLEY,
        keys_in_group: 3,
        keys_move_every: Duration::from_secs(4),
        fold_rest: Duration::from_millis(900),
    };
    /// A key gets about as many calls, and more of them fall on both sides of a fault.
    pub const SPARSE: Self = Self {
        slowdown: 8,
        beat: Duration::from_secs(1),
        keys_in_group: 1,
        keys_move_every: Duration::from_secs(12),
        fold_rest: Duration::from_secs(3),
    };
}

fn ttl_props((length, is_backend): (u64, bool)) -> Props {
    let (sweeper, backend) = if is_backend { (0, length) } else { (length, 0) };
    Props {
        sweeper_object_ttl: seconds(sweeper as i64),
        backend_object_ttl: seconds(backend as i64),
        ..Props::default()
    }
}

struct Shared {
    pace: Pace,
    history: Arc<History>,
    gateways: Vec<Gateway>,
    began: Instant,
    next_value: AtomicU64,
    is_held: AtomicBool,
    is_stopping: AtomicBool,
    faults_passed: Notify,
    archive: parking_lot::Mutex<Archive>,
}

impl Shared {
    /// The first three groups are in use.
    fn key(&self, group: u64, number: u32) -> String {
        let first = self.began.elapsed().as_secs() / self.pace.keys_move_every.as_secs();
        format!("k{:04}-{number}", first + group)
    }
}

pub struct Workload {
    shared: Arc<Shared>,
    actors: JoinSet<()>,
}

impl Workload {
    /// It begins held.
    pub async fn start(
        seed: u64,
        pace: Pace,
        gateways: Vec<Gateway>,
        history: Arc<History>,
        repositories: Vec<String>,
    ) -> Self {
        Archive::create_type(&gateways[0].client).await;
        let mirror = gateways.iter().find(|gateway| gateway.site == Site::Mirror).unwrap();
        for kind in &KINDS {
            let props = Props {
                allow_mult: Some(kind.allow_mult),
                delete_mode: Some(kind.delete_mode.into()),
                sloppy_quorum: Some(kind.sloppy_quorum),
                undo_window: seconds(UNDO_WINDOW.as_secs() as i64),
                ..kind.ttls.first().copied().map(ttl_props).unwrap_or_default()
            };
            let at_mirror =
                gateways[0].client.create(kind.name, props).await.via(mirror.client.clone());
            eventually!(at_mirror.try_get("k", |_| {}).await.is_ok());
            for &(seconds, _) in kind.ttls.iter().take(1) {
                let place = Place { bucket_type: kind.name, bucket: "", key: String::new() };
                gateways[0].record_done(&place, Op::SetTtl { seconds }, Quorum::Sloppy, now());
            }
        }
        let (began, next_value, is_held, (is_stopping, faults_passed)) =
            (Instant::now(), AtomicU64::new(1), AtomicBool::new(true), Default::default());
        let shared = Arc::new(Shared {
            pace,
            history,
            gateways,
            began,
            next_value,
            is_held,
            is_stopping,
            faults_passed,
            archive: Default::default(),
        });
        let (mut actors, mut seeds) = (JoinSet::new(), StdRng::seed_from_u64(seed));
        let mut actor =
            || Actor { shared: shared.clone(), rng: StdRng::seed_from_u64(seeds.random()) };
        for _ in 0..CALLERS {
            actors.spawn(actor().use_keys());
        }
        for kind in &KINDS {
            actors.spawn(actor().run_jobs(kind));
            actors.spawn(actor().place_holds(kind));
        }
        actors.spawn(actor().race());
        actors.spawn(actor().back_up_and_restore(repositories));
        actors.spawn(actor().fold_after_faults());
        actors.spawn(actor().tidy_the_mirror());
        for gateway in shared.gateways.iter().filter(|gateway| gateway.site == Site::Main) {
            actors.spawn(actor().fold(gateway.clone()));
        }
        Self { shared, actors }
    }

    /// While it is held, it begins no call.
    pub fn hold(&self, is_held: bool) {
        self.shared.is_held.store(is_held, Ordering::Relaxed);
    }

    /// Says that no passing fault is active any more.
    pub fn note_lull(&self) {
        self.shared.faults_passed.notify_waiters();
    }

    /// Returns when every job that it started is done.
    pub async fn stop(self) -> Archive {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        self.shared.faults_passed.notify_one();
        self.actors.join_all().await;
        self.shared.archive.lock().clone()
    }
}

struct Actor {
    shared: Arc<Shared>,
    rng: StdRng,
}

impl Actor {
    /// Returns whether to go on.
    async fn rest(&mut self, about: Duration) -> bool {
        let Shared { pace, began, .. } = *self.shared;
        let rest = about.mul_f64(self.rng.random_range(0.5..1.5)) * pace.slowdown;
        let beats = (began.elapsed() + rest).div_duration_f64(pace.beat).ceil();
        let until = began + pace.beat.mul_f64(beats) + VOLLEY.mul_f64(self.rng.random());
        let goes_on = || !self.shared.is_stopping.load(Ordering::Relaxed);
        while goes_on() && Instant::now() < until {
            tokio::time::sleep(until.duration_since(Instant::now()).min(PAUSE * pace.slowdown))
                .await;
        }
        while goes_on() && self.shared.is_held.load(Ordering::Relaxed) {
            tokio::time::sleep(PAUSE).await;
        }
        goes_on()
    }

    fn next_value(&self) -> Value {
        self.shared.next_value.fetch_add(1, Ordering::Relaxed)
    }

    async fn use_keys(mut self) {
        while self.rest(PAUSE).await {
            let (rng, shared) = (&mut self.rng, self.shared.clone());
            let (kind, gateway) =
                (KINDS.choose(rng).unwrap(), shared.gateways.choose(rng).unwrap());
            let key =
                shared.key(rng.random_range(0..3), rng.random_range(0..shared.pace.keys_in_group));
            let place = Place { bucket_type: kind.name, bucket: BUCKETS.choose(rng).unwrap(), key };
            let quorum = if gateway.site == Site::Main && rng.random() {
                Quorum::Strict
            } else {
                Quorum::Sloppy
            };
            match rng.random_range(0..23) {
                0..5 => self.put(gateway, &place, quorum, None).await,
                5 => gateway.delete(&place, quorum, None).await,
                roll @ (6 | 7 | 20..) => gateway.touch(&place, roll > 7).await,
                8 => gateway.query(&place, self.next_value().saturating_sub(1000)).await,
                roll => {
                    let Ok(read) = gateway.get(&place, quorum).await else { continue };
                    // It must leave the context valid.
                    if roll < 15 && rng.random_bool(0.3) {
                        shared.gateways.choose(rng).unwrap().touch(&place, false).await;
                    }
                    match roll {
                        9..12 => self.put(gateway, &place, quorum, Some(read)).await,
                        12..15 => gateway.delete(&place, quorum, Some(read)).await,
                        _ => {}
                    }
                }
            }
        }
    }

    async fn put(&mut self, gateway: &Gateway, place: &Place, quorum: Quorum, read: Option<Read>) {
        gateway.put(place, self.next_value(), quorum, read, self.rng.random_bool(0.25)).await;
    }

    /// Each round has keys of its own, so that nothing else makes room for a second winner.
    async fn race(mut self) {
        let shared = self.shared.clone();
        let main: Vec<_> =
            shared.gateways.iter().filter(|gateway| gateway.site == Site::Main).collect();
        while self.rest(4 * PAUSE).await {
            let racers: Vec<_> = main.sample(&mut self.rng, 3).copied().collect();
            let bucket_type = KINDS[self.rng.random_range(0..2)].name;
            let place =
                Place { bucket_type, bucket: BUCKETS[0], key: format!("r{}", self.next_value()) };
            let mut read = None;
            for _ in 0..2 {
                let put = |gateway: &&'_ Gateway| {
                    let (gateway, place, read, value) =
                        (Gateway::clone(gateway), place.clone(), read.clone(), self.next_value());
                    async move { gateway.put(&place, value, Quorum::Strict, read, true).await }
                };
                let (began, puts) = (now(), Vec::from_iter(racers.iter().map(put)));
                let acknowledged =
                    futures::future::join_all(puts).await.into_iter().filter(|&won| won).count();
                racers[0].record_done(&place, Op::Race { acknowledged }, Quorum::Strict, began);
                read = racers[0].get(&place, Quorum::Strict).await.ok();
            }
            let place = Place { key: format!("{}-again", place.key), ..place };
            racers[0].put_repeatedly(&place, self.next_value(), &racers[1..]).await;
        }
    }

    async fn fold(mut self, gateway: Gateway) {
        while self.rest(self.shared.pace.fold_rest).await {
            let (kind, bucket) =
                (KINDS.choose(&mut self.rng).unwrap(), BUCKETS.choose(&mut self.rng).unwrap());
            let place = Place { bucket_type: kind.name, bucket, key: String::new() };
            // One that fails has shown nothing.
            tokio::time::timeout(2 * CALL_LIMIT, gateway.fold(&place)).await.ok();
        }
    }

    /// A member that is just back is ready for a moment before it has what it missed.
    async fn fold_after_faults(mut self) {
        let shared = self.shared.clone();
        while !shared.is_stopping.load(Ordering::Relaxed) {
            shared.faults_passed.notified().await;
            let gateway = &shared.gateways[self.rng.random_range(0..AAE)];
            let fold_all = async {
                while !gateway.are_all_ready().await? {
                    tokio::time::sleep(VOLLEY).await;
                }
                let place = |kind: &Kind| Place {
                    bucket_type: kind.name,
                    bucket: BUCKETS[0],
                    key: String::new(),
                };
                let places = KINDS.each_ref().map(place);
                futures::future::try_join_all(Vec::from_iter(
                    places.iter().map(|place| gateway.fold(place)),
                ))
                .await
            };
            // One that fails has shown nothing.
            tokio::time::timeout(CALL_LIMIT, fold_all).await.ok();
        }
    }

    /// Asks the mirror for what must not cost the other clusters anything.
    async fn tidy_the_mirror(mut self) {
        let mirror = self
            .shared
            .gateways
            .iter()
            .find(|gateway| gateway.site == Site::Mirror)
            .unwrap()
            .clone();
        while self.rest(10 * PAUSE).await {
            let place = Place {
                bucket_type: KINDS.choose(&mut self.rng).unwrap().name,
                bucket: BUCKETS[0],
                key: String::new(),
            };
            let (bucket_type, bucket) = (place.bucket_type.to_owned(), place.bucket.to_owned());
            let event = || {
                mirror.event(
                    &place,
                    Op::Clear { up_to: Stamp::MAX, is_erase: true },
                    Quorum::Sloppy,
                )
            };
            let (filter, change_method) =
                (Some(mirror.bucket(&place).filter()), ChangeMethod::Job.into());
            let erase = v1::EraseKeysRequest { filter, change_method, ..Default::default() };
            let drop = v1::DropBucketRequest {
                bucket_type: bucket_type.clone(),
                bucket,
                ..Default::default()
            };
            let (props, confirm_expiry) = (Some(ttl_props((1, true))), Some(u64::MAX));
            let update = v1::UpdateTypeRequest {
                bucket_type,
                props,
                confirm_expiry,
                allow_short_ttl: true,
                ..Default::default()
            };
            mirror.write(event(), mirror.client.folds().erase_keys(erase)).await;
            mirror.write(event(), mirror.client.buckets().drop_bucket(drop)).await;
            mirror.write(event(), mirror.client.buckets().update_type(update)).await;
        }
    }
}
