//! Delete.
//!
//! 1. The tombstone is the client's context or, without one, what a quorum read returns.
//! 2. It goes to the key's coordinator first. Without a context, whatever is left there is
//!    inspected and erased too: the read may have missed a write that only it had taken.
//! 3. It goes to the other replicas.
//!
//! Invariant: every message is a tombstone of inspected versions, so it can be late or repeated.

use kv_core::base::quorum::Votes;
use kv_core::records::encoding::encode;
use kv_core::replication::replica::Replica;
use kv_core::replication::write;
use kv_core::{Object, Result};
use proto::internal::write::Action;
use proto::v1::{DeleteRequest, DeleteResponse};

use crate::Gateway;
use crate::read::Values;
use crate::replicate::{NOT_APPLIED, Replication};
use crate::route::{Asked, Key};

/// Writes that keep coming after this many are simply later than the delete.
const ATTEMPTS: u32 = 8;

impl Gateway {
    /// Gives the head. A caller that accepts fewer replicas for the write accepts them for the read.
    pub(crate) async fn read_before_writing(&self, key: &mut Key, needed: Asked) -> Result<Object> {
        let quorum = |key: &Key| {
            let replicas = key.read_quorum(None, None)?.replicas;
            Ok(Votes { replicas: replicas.min(needed.of(key.replicas()).replicas), primaries: 0 })
        };
        let seen = self.read(key, quorum, true, Values::None).await;
        Ok(seen.map_err(|error| error.and(NOT_APPLIED))?.object)
    }

    pub(crate) async fn delete_one(&self, request: DeleteRequest) -> Result<DeleteResponse> {
        let mut key =
            Key::for_writing(&self.lanes, &request.bucket_type, &request.bucket, &request.key)?;
        let needed = key.write_quorum(request.w.as_deref(), request.pw.as_deref())?;
        let context =
            key.decode_context(&request.context)?.filter(|_| !key.rules.props.last_write_wins);
        let mut replication = Replication::plan(&key, needed, key.rules.props.sync, false)?;
        let mut tombstone = match &context {
            Some(context) => context.erased(key.now),
            None => {
                let seen = self.read_before_writing(&mut key, needed).await?;
                write::delete_all(&seen, key.now, key.view.topology.max_clock_offset)
            }
        };

        for attempt in 1..=ATTEMPTS {
            let result = replication
                .coordinate_idempotent(Action::Delete(encode(&tombstone).into()))
                .await?;
            let left = result.to_replica()?.unwrap_or_default().object;
            tombstone.stamps.written_at = tombstone.stamps.written_at.max(left.stamps.written_at);
            if context.is_some() || attempt == ATTEMPTS {
                break;
            }
            tombstone.merge(&left.history());
            if left.is_tombstone() {
                break;
            }
        }
        let context = key.context(&tombstone);
        replication.finish(&Replica::unproven(tombstone)).await?;
        Ok(DeleteResponse { context })
    }
}
