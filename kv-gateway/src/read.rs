//! The quorum read.
//!
//! 1. Ask every replica for its head, and one of them for the values too.
//! 2. When the quorum is met, merge what came, and fetch any value that is still missing.
//! 3. When the rest have answered, queue the key for repair if the primaries disagree.
//!
//! Invariant: a read changes nothing itself, and prompts no clean-up.

use futures::stream::{FuturesUnordered, StreamExt};
use kv_core::base::quorum::{ReadTally, Votes};
use kv_core::replication::repair;
use kv_core::replication::replica::Replica;
use kv_core::{Error, Reason, Result};
use kv_replicas::Haste;
use proto::internal::Read;

use crate::Gateway;
use crate::budget::hold;
use crate::route::{Key, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    None,
    Visible,
    /// Hidden siblings' too.
    All,
}

type Copies = Vec<(Target, Replica)>;

fn merged(copies: &Copies) -> Replica {
    Replica::merged(copies.iter().map(|(_, copy)| copy))
}

impl Key {
    pub fn read_at(
        &self,
        target: &Target,
        head: bool,
        haste: Haste,
    ) -> impl Future<Output = Result<Option<Replica>>> + use<> {
        let read = Read { claim: self.claim.clone(), ..target.read(&self.address, head) };
        let outcome = self.lanes.read(&target.node, read, haste);
        async move { outcome.await?.to_replica() }
    }

    async fn fetch_values(&self, copies: &mut Copies, values: Values) -> Result<Replica> {
        loop {
            let replica = merged(copies);
            let lacks_value = |sibling: &&kv_core::Sibling| sibling.body.is_none();
            let missing = match values {
                Values::None => None,
                Values::Visible => self.rules.visible(&replica.object, self.now).find(lacks_value),
                Values::All => replica.object.siblings.iter().find(lacks_value),
            };
            let Some(dot) = missing.map(|sibling| sibling.dot) else { return Ok(replica) };
            let mut cause = Reason::Internal.because("no replica holds it");
            let mut fetched = false;
            for (target, copy) in
                copies.iter_mut().filter(|(_, copy)| copy.object.sibling(dot).is_some())
            {
                match self.read_at(target, false, Haste::Needed).await {
                    Ok(whole) => (*copy, fetched) = (whole.unwrap_or_default(), true),
                    Err(error) => cause = error,
                }
                if fetched {
                    hold(copy.object.body_bytes())?;
                    break;
                }
            }
            kv_core::ensure!(
                fetched,
                QuorumNotMet,
                "the latest value cannot be fetched ({cause}); try again"
            );
        }
    }
}

impl Gateway {
    /// Reads again if partitions change hands meanwhile.
    pub(crate) async fn read(
        &self,
        key: &mut Key,
        needed: impl Fn(&Key) -> Result<Votes>,
        notfound_ok: bool,
        values: Values,
    ) -> Result<Replica> {
        loop {
            let result = self.read_once(key, needed(key)?, notfound_ok, values).await;
            if !key.is_outdated() {
                return result;
            }
            key.refresh()?;
        }
    }

    async fn read_once(
        &self,
        key: &Key,
        needed: Votes,
        notfound_ok: bool,
        values: Values,
    ) -> Result<Replica> {
        let route = key.read_route();
        let [reachable, _] = route.votes();
        reachable.require(needed, "r").map_err(|error| short(error, None))?;
        let own = &self.node.name;
        let nearest =
            route.targets.iter().find(|target| target.node == *own).or(route.targets.first());
        let mut tally = ReadTally::new(needed, notfound_ok, reachable.primaries);
        let ask = |target: &Target| {
            let head = values == Values::None || Some(target) != nearest;
            let answer = key.read_at(target, head, route.haste(target, nearest, own, needed));
            let target = target.clone();
            async move { (target, answer.await) }
        };
        let mut answers: FuturesUnordered<_> = route.targets.iter().map(ask).collect();

        let (mut copies, mut cause) = (Copies::new(), None);
        while !tally.is_met()
            && let Some((target, answer)) = answers.next().await
        {
            match answer {
                Ok(copy) => {
                    hold(copy.as_ref().map_or(0, |copy| copy.object.body_bytes()))?;
                    tally.answer(target.is_primary(), copy.is_some());
                    copies.push((target, copy.unwrap_or_default()));
                }
                Err(error) => {
                    tally.failure(target.is_primary());
                    cause = cause.filter(is_claimed).or(Some(error));
                }
            }
        }
        let verdict = match tally.is_met() {
            true => Ok(()),
            false => tally.conclude(key.rules.is_live(&merged(&copies).object, key.now)),
        };
        let result = match verdict {
            Ok(()) => key.fetch_values(&mut copies, values).await,
            Err(error) => {
                Err(cause.take_if(|it| is_claimed(it)).unwrap_or_else(|| short(error, cause)))
            }
        };

        let (repairs, address) = (self.repairs.clone(), key.address.clone());
        // A slow replica can keep this waiting long after the call, so it holds no values.
        let primary_head = |(target, copy): (Target, Replica)| {
            target.is_primary().then(|| copy.object.into_head())
        };
        let mut heads: Vec<_> = copies.into_iter().filter_map(primary_head).collect();
        tokio::spawn(async move {
            while let Some((target, answer)) = answers.next().await {
                heads.extend(
                    answer.ok().and_then(|copy| primary_head((target, copy.unwrap_or_default()))),
                );
            }
            if !repair::agree(heads.iter()) {
                repairs.push(address);
            }
        });
        result
    }
}

/// Whether a read has failed for another coordinator's claim.
pub fn is_claimed(error: &Error) -> bool {
    error.reason == Reason::Conflict
}

/// Completes the message of a quorum that was not met.
pub fn short(error: Error, cause: Option<Error>) -> Error {
    let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
    error.reason.because(format!(
        "{error}{cause}; bring back any nodes that are down, or ask for a lower quorum"
    ))
}
