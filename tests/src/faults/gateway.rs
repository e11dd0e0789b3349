//! The calls about one key, each recorded in the history.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kv_core::{Reason, Stamp};
use proto::v1;
use tonic::Status;

use super::history::{Basis, Event, History, Op, Outcome, Place, Quorum, Site, Value};
use super::kinds::{INDEX, kind_of, own_ttl};
use crate::{Bucket, Client, at, entry, now, number};

/// Shorter than the gateway's own limit, so that some writes go on after their callers gave up.
pub const CALL_LIMIT: Duration = Duration::from_secs(2);

/// What a Get gives a write to go by.
pub type Read = (Basis, Bytes);

#[derive(Clone)]
pub struct Gateway {
    pub name: String,
    pub client: Client,
    pub site: Site,
    pub history: Arc<History>,
}

fn primaries(quorum: Quorum) -> Option<String> {
    match quorum {
        Quorum::Sloppy | Quorum::Fold => None,
        Quorum::Strict => Some("quorum".to_owned()),
        Quorum::Final => Some("all".to_owned()),
    }
}

async fn in_time<T>(
    call: impl Future<Output = Result<tonic::Response<T>, Status>>,
) -> Result<T, Status> {
    let late = |_| Status::deadline_exceeded("no answer");
    Ok(tokio::time::timeout(CALL_LIMIT, call).await.map_err(late)??.into_inner())
}

pub fn value_of(found: &v1::Match) -> Value {
    match found.term.as_ref().and_then(|term| term.kind.as_ref()) {
        Some(v1::term::Kind::Number(value)) => value.cast_unsigned(),
        other => panic!("an index has the term {other:?}"),
    }
}

fn shown(got: &v1::GetResponse) -> Vec<(Value, Stamp)> {
    let value = |sibling: &v1::Sibling| str::from_utf8(&sibling.value).unwrap().parse().unwrap();
    got.siblings.iter().map(|sibling| (value(sibling), at(sibling.last_modified))).collect()
}

impl Gateway {
    pub fn bucket(&self, place: &Place) -> Bucket {
        self.client.bucket(place.bucket_type, place.bucket)
    }

    /// A call that begins now, and whose outcome is not known yet.
    pub fn event(&self, place: &Place, op: Op, quorum: Quorum) -> Event {
        let (place, site, gateway) = (place.clone(), self.site, self.name.clone());
        Event {
            place,
            op,
            began: now(),
            ended: now(),
            outcome: Outcome::Unknown,
            quorum,
            site,
            gateway,
        }
    }

    pub fn record_done(&self, place: &Place, op: Op, quorum: Quorum, began: Stamp) {
        self.history.record(Event {
            began,
            outcome: Outcome::Done,
            ..self.event(place, op, quorum)
        });
    }

    /// The event is recorded first, so that the history has it however the run ends.
    pub async fn write<T>(
        &self,
        event: Event,
        call: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Option<(usize, T)> {
        let number = self.history.record(event);
        let answer = in_time(call).await;
        let is_refusal = |status: &Status| {
            status.message().contains("nothing was written")
                || proto::from_status(status).reason == Reason::Unreachable
        };
        let outcome = match &answer {
            Ok(_) => Outcome::Done,
            Err(status) if is_refusal(status) => Outcome::Refused,
            Err(_) => Outcome::Unknown,
        };
        self.history.amend(number, |event| (event.ended, event.outcome) = (now(), outcome));
        answer.ok().map(|answer| (number, answer))
    }

    pub async fn get(&self, place: &Place, quorum: Quorum) -> Result<Read, Status> {
        let (began, request) = (now(), self.bucket(place).get_request(&place.key));
        let got = in_time(
            self.client.key_value().get(v1::GetRequest { pr: primaries(quorum), ..request }),
        )
        .await?;
        let basis = Basis { values: shown(&got).into_iter().map(|(value, _)| value).collect() };
        self.record_done(place, Op::Get { shown: shown(&got) }, quorum, began);
        Ok((basis, got.context))
    }

    fn put_request(&self, place: &Place, value: Value) -> v1::PutRequest {
        let indexes = vec![entry(INDEX, number(value.cast_signed()))];
        let ttl = own_ttl(&place.key, value).map(proto::time::from_duration);
        v1::PutRequest {
            indexes,
            ttl,
            metadata: [("path".to_owned(), value.to_string())].into(),
            ..self.bucket(place).put_request(&place.key, value.to_string())
        }
    }

    /// Says whether it was acknowledged.
    pub async fn put(
        &self,
        place: &Place,
        value: Value,
        quorum: Quorum,
        read: Option<Read>,
        is_conditional: bool,
    ) -> bool {
        let (over, context) = read.unzip();
        let context = context.unwrap_or_default();
        let request = v1::PutRequest {
            if_none_match: is_conditional && context.is_empty(),
            if_not_modified: is_conditional && !context.is_empty(),
            pw: primaries(quorum),
            context,
            ..self.put_request(place, value)
        };
        let event = self.event(place, Op::Put { value, over }, quorum);
        self.write(event, self.client.key_value().put(request)).await.is_some()
    }

    /// One Put, sent through this gateway and through others.
    pub async fn put_repeatedly(&self, place: &Place, value: Value, others: &[&Self]) {
        let send = async |gateway: &Self| {
            gateway.client.key_value().put(self.put_request(place, value)).await
        };
        let sends: Vec<_> = others.iter().copied().chain([self]).map(send).collect();
        let all = async {
            let answers: Result<Vec<_>, _> =
                futures::future::join_all(sends).await.into_iter().collect();
            answers.map(tonic::Response::new).map_err(|_| Status::unknown("some may have applied"))
        };
        self.write(self.event(place, Op::Put { value, over: None }, Quorum::Sloppy), all).await;
    }

    pub async fn delete(&self, place: &Place, quorum: Quorum, read: Option<Read>) {
        let (over, context) = read.filter(|(_, context)| !context.is_empty()).unzip();
        let request = v1::DeleteRequest {
            context: context.unwrap_or_default(),
            pw: primaries(quorum),
            ..self.bucket(place).delete_request(&place.key)
        };
        self.write(
            self.event(place, Op::Delete { over }, quorum),
            self.client.key_value().delete(request),
        )
        .await;
    }

    pub async fn touch(&self, place: &Place, with_get: bool) {
        let is_strict = self.site == Site::Main && !kind_of(place.bucket_type).sloppy_quorum;
        let quorum = if is_strict { Quorum::Strict } else { Quorum::Sloppy };
        let (event, mut calls) =
            (self.event(place, Op::Touch { values: Vec::new() }, quorum), self.client.key_value());
        let (began, get) = (event.began, self.bucket(place).get_request(&place.key));
        if !with_get {
            let v1::GetRequest { bucket_type, bucket, key, .. } = get;
            self.write(event, calls.touch(v1::TouchRequest { bucket_type, bucket, key })).await;
        } else if let Some((number, got)) =
            self.write(event, calls.get(v1::GetRequest { touch: true, ..get })).await
        {
            let values = shown(&got).into_iter().map(|(value, _)| value).collect();
            self.history.amend(number, |event| event.op = Op::Touch { values });
            self.record_done(place, Op::Get { shown: shown(&got) }, quorum, began);
        }
    }

    pub async fn query(&self, place: &Place, from: Value) {
        let request = v1::QueryRequest {
            from: number(from.cast_signed()),
            ..self.bucket(place).query_request(INDEX)
        };
        let began = now();
        for found in
            in_time(self.client.key_value().query(request)).await.unwrap_or_default().matches
        {
            let op = Op::Listed { value: value_of(&found) };
            self.record_done(&Place { key: found.key, ..place.clone() }, op, Quorum::Sloppy, began);
        }
    }

    pub async fn are_all_ready(&self) -> Result<bool, Status> {
        let status = in_time(self.client.cluster().get_status(v1::GetStatusRequest {})).await?;
        Ok(status.members.iter().all(|member| member.ready))
    }

    /// Lists a bucket's live keys. That is judged only if all members were ready: like a read, a
    /// fold cannot know what was written on the far side of a partition.
    pub async fn fold(&self, place: &Place) -> Result<(), Status> {
        let (began, were_all_ready, mut keys) = (now(), self.are_all_ready().await?, Vec::new());
        let request =
            v1::FindKeysRequest { filter: Some(self.bucket(place).filter()), ..Default::default() };
        let mut pages = in_time(self.client.folds().find_keys(request)).await?;
        while let Some(page) = pages.message().await? {
            keys.extend(page.keys.into_iter().map(|info| info.key));
        }
        if were_all_ready && self.are_all_ready().await? {
            self.record_done(place, Op::Found { keys }, Quorum::Fold, began);
        }
        Ok(())
    }
}
