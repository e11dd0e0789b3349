//! The lawyer: it holds keys that are in use, for longer than most TTLs, and looks whether they stay.

use std::time::Duration;

use kv_core::{Reason, Stamp};
use proto::v1;
use rand::RngExt;

use super::Actor;
use crate::faults::history::{Cover, Op, Place, Quorum, Site};
use crate::faults::kinds::{BUCKETS, INDEX, Kind};
use crate::{Client, now, number};

impl Cover {
    fn narrow(&self, filter: &mut v1::Filter) {
        match self {
            Self::Keys(keys) => {
                filter.start_key = Some(keys.start().clone());
                filter.end_key = Some(keys.end().clone());
            }
            Self::Values(values) => {
                let any_of = values.clone().filter_map(|it| number(it.cast_signed())).collect();
                filter.index = Some(v1::IndexFilter { name: INDEX.into(), equals: None, any_of });
            }
        }
    }
}

impl Actor {
    pub(super) async fn place_holds(mut self, kind: &'static Kind) {
        while self.rest(Duration::from_secs(8)).await {
            let (shared, first) = (self.shared.clone(), self.next_value());
            let in_use = |(bucket, group)| Place {
                bucket_type: kind.name,
                bucket,
                key: shared.key(group, 0),
            };
            let places = [(BUCKETS[0], 0), (BUCKETS[1], 0), (BUCKETS[1], 2)].map(in_use);
            self.visit(&places, true).await;
            let cover = match self.rng.random() {
                true => Cover::Keys(places[0].key.clone()..=shared.key(2, 9)),
                false => Cover::Values(first.saturating_sub(30)..=first + 60),
            };
            self.hold(kind, cover, &places).await;
        }
    }

    async fn hold(&mut self, kind: &'static Kind, cover: Cover, witnesses: &[Place]) {
        let place = Place { bucket_type: kind.name, bucket: "", key: String::new() };
        let op = |release| Op::Hold { cover: cover.clone(), release };
        let number = self.begin(&place, op(Stamp::MAX..=Stamp::MAX));
        let (name, mut filter) =
            (format!("h{number}"), self.shared.gateways[0].bucket(&place).filter());
        cover.narrow(&mut filter);
        let request = &v1::PlaceHoldRequest {
            name: name.clone(),
            filter: Some(filter),
            allow_unknown_index: true,
            ..Default::default()
        };
        let place =
            |client: Client| async move { client.holds().place_hold(request.clone()).await };
        let job_id = self.insist(place).await.into_inner().job_id;
        // Some are released before they are in force.
        if self.rng.random_bool(0.85) {
            if !job_id.is_empty() {
                self.await_done(&job_id).await;
            }
            self.finish(number, op(Stamp::MAX..=Stamp::MAX));
            for _ in 0..self.rng.random_range(1..4) {
                self.rest(Duration::from_secs(1)).await;
                self.visit(witnesses, false).await;
                self.look_from_the_peers(witnesses).await;
            }
        }
        let (began, history) = (now(), self.shared.history.clone());
        history.amend(number, |event| event.op = op(began..=Stamp::MAX));
        let request = &v1::ReleaseHoldRequest { name, ..Default::default() };
        let release = |client: Client| async move {
            match client.holds().release_hold(request.clone()).await {
                Err(status) if proto::from_status(&status).reason == Reason::UnknownHold => {
                    Ok(None)
                }
                released => released.map(|released| Some(released.into_inner().job_id)),
            }
        };
        // An answer that was lost may have named a job which is still running.
        let released = self.insist(release).await.filter(|job_id| !job_id.is_empty());
        if let Some(job_id) = released {
            self.await_done(&job_id).await;
            history.amend(number, |event| event.op = op(began..=now()));
        }
        self.visit(witnesses, false).await;
    }

    async fn look_from_the_peers(&self, places: &[Place]) {
        for gateway in self.shared.gateways.iter().filter(|gateway| gateway.site != Site::Main) {
            for place in places {
                // One that fails has shown nothing.
                gateway.get(place, Quorum::Sloppy).await.ok();
            }
        }
    }
}
