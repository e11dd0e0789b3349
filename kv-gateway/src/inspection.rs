//! The reads that come before a write.

use kv_core::base::quorum::Votes;
use kv_core::{Object, Result, ensure};

use crate::Gateway;
use crate::read::Values;
use crate::replicate::NOT_APPLIED;
use crate::route::{Asked, Key};

impl Gateway {
    /// Gives the head. It is a majority's if one can be had, as the first primary may lack a write that
    /// another has coordinated. Otherwise a caller that accepts fewer replicas accepts them here too.
    pub(crate) async fn read_before_writing(&self, key: &mut Key, needed: Asked) -> Result<Object> {
        let accepted = |key: &Key| {
            let replicas = key.read_quorum(None, None)?.replicas;
            Ok(Votes { replicas: replicas.min(needed.of(key.replicas()).replicas), primaries: 0 })
        };
        let preferred = |key: &Key| Ok(key.majority(accepted(key)?));
        let mut seen = self.read(key, preferred, true, Values::None).await;
        if seen.is_err() && accepted(key)? != preferred(key)? {
            seen = self.read(key, accepted, true, Values::None).await;
        }
        Ok(seen.map_err(|error| error.and(NOT_APPLIED))?.object)
    }

    /// For a key that may be held: gives a head that has seen all that the context covers. The
    /// context loses the versions that are proved to be stored nowhere.
    pub(crate) async fn inspect_context(
        &self,
        key: &mut Key,
        needed: Asked,
        context: &mut Object,
    ) -> Result<Object> {
        let seen = self.read_before_writing(key, needed).await?;
        if seen.vector.descends(&context.vector) {
            return Ok(seen);
        }
        let written_at = context.stamps.written_at;
        let has_spread = written_at < key.view.agreed().spread;
        let settled = self.node.settled_with_peers(&key.view, key.address.bucket_type());
        let quorum = |key: &Key| {
            let primaries = if has_spread { 1 } else { key.replicas() };
            Ok(Votes { replicas: primaries, primaries })
        };
        let seen = self.read(key, quorum, true, Values::None).await;
        let seen = seen.map_err(|error| error.and(NOT_APPLIED))?.object;
        ensure!(
            has_spread || written_at < settled || seen.vector.descends(&context.vector),
            QuorumNotMet,
            "the context covers a value that has not reached these replicas yet, and may be held; \
             try again; {NOT_APPLIED}"
        );
        context.narrow_to(&seen);
        Ok(seen)
    }
}
