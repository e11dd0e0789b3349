//! The reads that claim a key for its coordinator.

use std::time::Duration;

use kv_core::base::quorum::{Quorum, Votes};
use kv_core::replication::claims::TERM;
use kv_core::{Object, Result};
use proto::internal::KeyClaim;

use crate::Gateway;
use crate::read::{Values, is_claimed};
use crate::replicate::{Claimed, Replication};
use crate::route::{Asked, Key};

const PAUSE: Duration = Duration::from_millis(100);

/// The read before a conditional write meets the primaries that acknowledged any earlier one.
fn condition_quorum(key: &Key) -> Result<Votes> {
    let needed = key.majority(key.read_quorum(None, None)?);
    Ok(Votes { primaries: needed.primaries.max(Quorum::Majority.of(key.replicas())), ..needed })
}

fn majority_of_primaries(key: &Key) -> Result<Votes> {
    let primaries = Quorum::Majority.of(key.replicas());
    Ok(Votes { replicas: primaries, primaries })
}

impl Gateway {
    pub(crate) async fn claim_for_put(
        &self,
        key: &mut Key,
        write: &mut Replication,
    ) -> Result<Object> {
        self.claim(key, write, true, condition_quorum).await
    }

    /// Without a majority of the primaries there is no claim to be had, and the Delete goes on.
    pub(crate) async fn claim_for_delete(
        &self,
        key: &mut Key,
        write: &mut Replication,
        needed: Asked,
    ) -> Result<Object> {
        let seen = match self.claim(key, write, false, majority_of_primaries).await {
            Err(_) => self.read_before_writing(key, needed).await,
            seen => seen,
        };
        // What it erases unseen goes by the time, which must be from after the claim.
        key.refresh().and(seen).map_err(|error| write.unfinished(error))
    }

    /// Waits for as long as another coordinator has the key, and gives the head.
    async fn claim(
        &self,
        key: &mut Key,
        write: &mut Replication,
        is_for_put: bool,
        quorum: fn(&Key) -> Result<Votes>,
    ) -> Result<Object> {
        loop {
            write.claimed = None;
            let coordinator = write.next_coordinator()?;
            key.refresh().map_err(|error| write.unfinished(error))?;
            let term_ends_at = key.now.plus(TERM);
            let has_others = key.replicas() > 1;
            key.claim =
                has_others.then(|| KeyClaim { coordinator: coordinator.to_string(), is_for_put });
            let seen = self.read(key, quorum, true, Values::None).await;
            key.claim = None;
            match seen {
                Err(error) if is_claimed(&error) => tokio::time::sleep(PAUSE).await,
                Err(error) => return Err(write.unfinished(error)),
                Ok(seen) => {
                    write.claimed = has_others.then_some(Claimed { coordinator, term_ends_at });
                    return Ok(seen.object);
                }
            }
        }
    }
}
