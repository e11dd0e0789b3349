//! Touch.
//!
//! 1. Read a majority. If nothing is live, that is the answer.
//! 2. The coordinator takes in what was read, and dates the siblings that are live by its clock.
//! 3. The other replicas get its head, and the values only if they lack them.
//!
//! Invariant: no dot is minted, so a Touch outlives nothing that would have removed the value.

use kv_core::base::quorum::Votes;
use kv_core::replication::replica::Replica;
use kv_core::{Object, Reason, Result, ensure};
use proto::internal::write::Action;
use proto::time::timestamp;
use proto::v1::{TouchRequest, TouchResponse};

use crate::Gateway;
use crate::read::Values;
use crate::replicate::{NOT_APPLIED, Replication};
use crate::route::Key;

/// The first sends heads only; the others send values, and read again if a reap overtakes them.
const ATTEMPTS: u32 = 4;

impl Gateway {
    /// Gives the object as it was read and then touched.
    pub(crate) async fn renew(
        &self,
        key: &mut Key,
        needed: impl Fn(&Key) -> Result<Votes>,
        values: Values,
    ) -> Result<Object> {
        let mut attempt = 1;
        loop {
            let mut replication =
                Replication::plan(key, key.write_quorum(None, None)?, key.rules.props.sync, false)?;
            let values = if attempt == 1 { values } else { Values::All };
            let seen = self.read(key, |key| Ok(key.majority(needed(key)?)), true, values).await;
            let Replica { mut object, read_at } = seen.map_err(|error| error.and(NOT_APPLIED))?;
            if !key.rules.is_live(&object, key.now) {
                return Ok(object);
            }
            let sent = if attempt == 1 { object.clone().into_head() } else { object.clone() };
            let touch = Action::Touch((&Replica { object: sent, read_at }).into());
            match replication.coordinate(touch, false).await {
                Err(error) if error.reason.wants_a_fresh_copy() => {
                    ensure!(attempt < ATTEMPTS, StaleCopy, "{error}");
                    attempt += 1;
                }
                Err(error) if error.reason == Reason::TooLate => {
                    return Err(Reason::QuorumNotMet.because(error.message));
                }
                result => {
                    let Some(touched) = result?.unwrap_or_default().to_replica()? else {
                        return Ok(Object::default());
                    };
                    replication.finish(&touched).await?;
                    object.merge(&touched.object);
                    return Ok(object);
                }
            }
        }
    }

    pub(crate) async fn touch_one(&self, request: TouchRequest) -> Result<TouchResponse> {
        let mut key =
            Key::for_writing(&self.lanes, &request.bucket_type, &request.bucket, &request.key)?;
        let object = self.renew(&mut key, |key| key.read_quorum(None, None), Values::None).await?;
        let live: Vec<_> = key.rules.visible(&object, key.now).collect();
        let deadlines = live.iter().filter_map(|sibling| key.rules.expires_at(sibling));
        Ok(TouchResponse {
            found: !live.is_empty(),
            expires_at: deadlines.max().and_then(timestamp),
            context: if live.len() == 1 { key.context(&object) } else { Default::default() },
        })
    }
}
