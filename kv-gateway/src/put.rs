//! Put: the write that mints a dot.

use kv_core::records::content::Content;
use kv_core::records::vector::Dot;
use kv_core::replication::replica::Replica;
use kv_core::replication::write::{self, Condition, Lifetime, Put, Restored};
use kv_core::{Object, Reason, Result};
use proto::internal::outcome::Kind;
use proto::internal::write::Action;
use proto::time::{duration, stamp};
use proto::v1::{PutOutcome, PutRequest, PutResponse};

use crate::Gateway;
use crate::read::Values;
use crate::replicate::{NOT_APPLIED, Replication};
use crate::route::Key;

/// Checks a request and turns it into what the coordinator needs.
fn prepare(key: &Key, request: &mut PutRequest) -> Result<Put> {
    let indexes = std::mem::take(&mut request.indexes).into_iter();
    let content = Content {
        content_type: std::mem::take(&mut request.content_type),
        metadata: std::mem::take(&mut request.metadata),
        indexes: indexes.map(TryInto::try_into).collect::<Result<_>>()?,
        value: std::mem::take(&mut request.value),
    };
    content.validate()?;
    let ttl = duration("ttl", request.ttl)?;
    let last_modified = stamp("last_modified", request.last_modified)?;
    let expires_at = stamp("expires_at", request.expires_at)?;
    Lifetime { last_modified, ttl, expires_at }.check(key.rules.expiry.ttl, key.now)?;
    let context = key.decode_context(&request.context)?;
    let condition = match (request.if_none_match, request.if_not_modified) {
        (false, false) => Condition::None,
        (true, false) => Condition::IfNoneMatch,
        (false, true) if context.is_some() => Condition::IfNotModified,
        (false, true) => {
            return Err(
                Reason::InvalidArgument.because("if_not_modified needs the context of a read")
            );
        }
        (true, true) => {
            return Err(
                Reason::InvalidArgument.because("give if_none_match or if_not_modified, not both")
            );
        }
    };
    let ignores_context = key.rules.props.last_write_wins && condition == Condition::None;
    Ok(Put {
        body: content.encode(),
        value_bytes: content.value.len() as u32,
        context: context.filter(|_| !ignores_context).unwrap_or_default(),
        ttl,
        last_modified,
        expires_at,
        condition,
        seen: Object::default(),
        kept_date: None,
        restored: last_modified.filter(|_| request.unless_purged).map(|first_written| Restored {
            first_written,
            last_purge: key.view.times.last_purge,
            is_from_a_backup: false,
        }),
    })
}

impl Gateway {
    pub(crate) async fn put_one(&self, mut request: PutRequest) -> Result<PutResponse> {
        let mut key =
            Key::for_writing(&self.lanes, &request.bucket_type, &request.bucket, &request.key)?;
        let needed = key.write_quorum(request.w.as_deref(), request.pw.as_deref())?;
        let mut put = prepare(&key, &mut request)?;
        let (sync, is_conditional) =
            (request.sync.unwrap_or(key.rules.props.sync), put.condition != Condition::None);
        let mut replication = Replication::plan(&key, needed, sync, is_conditional)?;
        replication.write_before = stamp("write_before", request.write_before)?;
        if put.suits_any_coordinator(&key.address, &key.rules) {
            replication.prefer_own_store();
        } else if is_conditional {
            put.seen = Box::pin(self.claim_for_put(&mut key, &mut replication)).await?;
        } else if put.keeps_date(&key.rules) {
            let seen = Box::pin(self.read_before_writing(&mut key, needed)).await?;
            put.kept_date = put.date_to_keep(&seen, &key.rules, key.now);
        }

        let mut response = PutResponse { context: request.context, ..PutResponse::default() };
        if let Some(restored) = put.restored {
            let purges = Box::pin(self.node.purges(&key.view)).await?;
            if purges.have_taken(
                &key.address,
                &Content::decode(&put.body)?.indexes,
                restored.first_written,
            ) {
                response.set_outcome(PutOutcome::Purged);
                return Ok(response);
            }
        }
        if !is_conditional
            && put.last_modified.is_some_and(|date| date < put.context.stamps.last_modified)
        {
            // The coordinator may lack the later value that the context has seen.
            let quorum = |key: &Key| key.read_quorum(None, None);
            let seen = Box::pin(self.read(&mut key, quorum, true, Values::Visible)).await;
            let seen = seen.map_err(|error| error.and(NOT_APPLIED))?.object;
            if put.is_outdated_by(&seen, &key.rules, key.now) {
                response.set_outcome(PutOutcome::NewerExists);
                if request.return_body {
                    (response.siblings, response.context) =
                        (key.siblings(&seen)?, key.context(&seen));
                }
                return Ok(response);
            }
        }
        let mut is_inspected = false;
        let result = loop {
            match replication.coordinate(Action::Put((&put).into()), request.return_body).await {
                Ok(Some(result)) => break result,
                Ok(None) => {
                    put.seen
                        .merge(&Box::pin(self.claim_for_put(&mut key, &mut replication)).await?);
                }
                Err(error) if error.reason == Reason::MissingValue && !is_inspected => {
                    let mut seen =
                        Box::pin(self.inspect_context(&mut key, needed, &mut put.context)).await?;
                    // A head brings no values, and only a conditional write is sure to replace them all.
                    seen.hollow_out(None, |_| !is_conditional);
                    put.seen.merge(&seen);
                    is_inspected = true;
                }
                Err(error) => return Err(error),
            }
        };
        response.set_outcome(match result.kind() {
            Kind::ImportExpired => PutOutcome::Expired,
            Kind::ImportSuperseded => PutOutcome::NewerExists,
            _ => PutOutcome::Stored,
        });
        let Some(mut copy) = result.to_replica()? else { return Ok(response) };
        let written = result.minted.map(|dot| Dot { actor: dot.actor, counter: dot.counter });
        if let Some(new) = copy.object.siblings.iter_mut().find(|it| Some(it.dot) == written) {
            new.body = Some(put.body);
        }
        // A repeated import is replicated too: the first attempt may have missed its quorum.
        let news = match written {
            Some(_) => replication.finish(&copy).await?,
            None => {
                replication
                    .finish(&Replica { object: copy.object.clone().into_head(), ..copy })
                    .await?
            }
        };
        if request.return_body {
            // The coordinator may have missed a write. This one has applied, whatever the read does.
            let quorum = |key: &Key| key.read_quorum(None, None);
            let seen = Box::pin(self.read(&mut key, quorum, true, Values::Visible)).await;
            let has_it = |seen: &Replica| seen.object.vector.descends(&copy.object.vector);
            copy = seen.ok().filter(has_it).unwrap_or(copy);
        } else {
            copy.object.merge(&news);
        }
        key.now = self.node.clock.now().unwrap_or(key.now);
        if request.return_body {
            response.siblings = key.siblings(&copy.object)?;
        }
        if request.return_body
            || write::caller_knows_all(&copy.object, written, &key.rules, key.now)
        {
            response.context = key.context(&copy.object);
        }
        Ok(response)
    }
}
