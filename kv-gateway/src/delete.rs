//! Delete.
//!
//! 1. The tombstone is the client's context or, without one, what a quorum read returns, which
//!    claims the key. It is refused if that read, or the coordinator, finds a held value under it.
//! 2. It goes to the key's coordinator first. Without a context, whatever is left there is
//!    inspected and erased too: the read may have missed a write that only it had taken.
//! 3. It goes to the other replicas.
//!
//! Invariant: every message is a tombstone of inspected versions, so it can be late or repeated.

use kv_core::records::encoding::encode;
use kv_core::replication::replica::Replica;
use kv_core::replication::{claims, sparing, write};
use kv_core::{Object, Result, Sibling};
use proto::internal::write::Action;
use proto::time::stamp;
use proto::v1::{DeleteRequest, DeleteResponse};

use crate::Gateway;
use crate::replicate::Replication;
use crate::route::Key;

/// Writes that keep coming after this many are simply later than the delete.
const ATTEMPTS: u32 = 8;

impl Gateway {
    pub(crate) async fn delete_one(&self, request: DeleteRequest) -> Result<DeleteResponse> {
        let mut key =
            Key::for_writing(&self.lanes, &request.bucket_type, &request.bucket, &request.key)?;
        let needed = key.write_quorum(request.w.as_deref(), request.pw.as_deref())?;
        let mut context =
            key.decode_context(&request.context)?.filter(|_| !key.rules.props.last_write_wins);
        let mut replication = Replication::plan(&key, needed, key.rules.props.sync, false)?;
        let write_before =
            stamp("write_before", request.write_before)?.filter(|_| context.is_none());
        let mut tombstone = Object::default();
        'claiming: loop {
            let seen = match &mut context {
                None => self.claim_for_delete(&mut key, &mut replication, needed).await?,
                Some(_) if !key.rules.holds.may_cover(&key.address) => Object::default(),
                Some(context) => Box::pin(self.inspect_context(&mut key, needed, context)).await?,
            };
            tombstone.merge(&match &context {
                Some(context) => context.erased(key.now),
                None => write::delete_all(&seen, key.now, key.view.topology.max_clock_offset),
            });
            claims::check_in_time(key.now, write_before)
                .and(sparing::check_spares(&tombstone, &seen, &key.rules))
                .map_err(|error| replication.unfinished(error))?;

            for attempt in 1..=ATTEMPTS {
                let delete = Action::Delete(encode(&tombstone).into());
                let Some(result) = replication.coordinate_idempotent(delete).await? else {
                    continue 'claiming;
                };
                let left = result.to_replica()?.unwrap_or_default().object;
                let written_at = tombstone.stamps.written_at.max(left.stamps.written_at);
                tombstone.stamps.written_at = written_at;
                // What was written from `write_before` on is later than this call.
                let is_later =
                    |it: &Sibling| write_before.is_some_and(|at| at <= it.stamps.written_at);
                if context.is_some() || attempt == ATTEMPTS || left.siblings.iter().any(is_later) {
                    break;
                }
                tombstone.merge(&left.history());
                if left.is_tombstone() {
                    break;
                }
            }
            break;
        }
        let context = key.context(&tombstone);
        replication.finish(&Replica::unproven(tombstone)).await?;
        Ok(DeleteResponse { context })
    }
}
