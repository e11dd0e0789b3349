//! The quorum write.
//!
//! 1. The first target coordinates. Another is tried only if the first provably did nothing.
//! 2. Its result goes to the other targets. A fallback stands in for one that fails, and a copy
//!    that a reap has overtaken is read from the coordinator again.
//! 3. The caller is answered at the quorum; the remaining sends go on by themselves.
//!
//! While partitions move, the quorum is needed among the old owners and among the new; and if the
//! layout changes under a write, its result is sent again by the new one.
//!
//! Invariant: one request mints at most one write's dots.

use futures::future::BoxFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use kv_core::quorum::Votes;
use kv_core::replica::Replica;
use kv_core::{Error, Reason, Result};
use proto::internal::write::Action;
use proto::internal::{Outcome, Write};

use crate::read::short;
use crate::route::{Asked, ByRing, Key, Route, Target};

pub const NOT_APPLIED: &str = "nothing was written";
pub const MAY_HAVE_APPLIED: &str = "the write may have applied";
const REREADS: u32 = 4;

/// A write on its way to the replicas of one key.
pub struct Replication {
    key: Key,
    route: Route,
    asked: Asked,
    needed: ByRing<Votes>,
    sync: bool,
    /// The target that has the write already.
    coordinator: Option<Target>,
    stored: ByRing<Votes>,
    cause: Option<Error>,
    sends: FuturesUnordered<BoxFuture<'static, (Target, Result<()>)>>,
}

impl Replication {
    /// Fails at once if too few nodes are up.
    pub fn plan(key: &Key, asked: Asked, sync: bool) -> Result<Self> {
        let replication = Self::new(key.clone(), asked, sync);
        replication.check_reachable().map(|()| replication)
    }

    fn new(key: Key, asked: Asked, sync: bool) -> Self {
        let other = key.view.topology.other_ring().map(|ring| ring.replicas(key.rules.props.n_val));
        let needed = [
            asked.of(key.replicas()),
            other.map(|all| asked.of(all).at_most(all)).unwrap_or_default(),
        ];
        let (route, stored, sends) =
            (key.write_route(), ByRing::default(), FuturesUnordered::new());
        Self { key, route, asked, needed, sync, coordinator: None, stored, cause: None, sends }
    }

    /// Starts again by the present layout.
    fn plan_again(&mut self) -> Result<()> {
        let mut key = self.key.clone();
        key.refresh()?;
        *self = Self::new(key, self.asked, self.sync);
        Ok(())
    }

    fn require(&self, votes: ByRing<Votes>) -> Result<()> {
        votes
            .into_iter()
            .zip(self.needed)
            .try_for_each(|(votes, needed)| votes.require(needed, "w"))
    }

    fn check_reachable(&self) -> Result<()> {
        self.require(self.route.votes())
            .map_err(|error| match self.cause.clone() {
                Some(cause) if matches!(cause.reason, Reason::DiskFull | Reason::Overloaded) => {
                    cause
                }
                cause => short(error, cause),
            })
            .map_err(|error| error.and(NOT_APPLIED))
    }

    pub async fn coordinate(&mut self, action: Action) -> Result<Outcome> {
        self.coordinate_while(action, |reason| reason.is_declined()).await
    }

    /// For a write that mints no dot, and so may be sent to any number of coordinators.
    pub async fn coordinate_idempotent(&mut self, action: Action) -> Result<Outcome> {
        self.coordinate_while(action, |reason| reason.is_declined() || reason.is_ambiguous()).await
    }

    async fn coordinate_while(
        &mut self,
        action: Action,
        may_go_on: fn(Reason) -> bool,
    ) -> Result<Outcome> {
        let write = Write::new(&self.key.address, action);
        let mut may_have_applied = self.coordinator.take().is_some();
        loop {
            let Some(target) = self.route.targets.first().cloned() else {
                return Err(Reason::QuorumNotMet.because("no replica is up").and(NOT_APPLIED));
            };
            let error = match self
                .key
                .node
                .write_one(&target.node, target.write(write.clone()), self.sync)
                .await
            {
                Ok(outcome) => {
                    self.coordinator = Some(target);
                    return Ok(outcome);
                }
                Err(error) => error,
            };
            may_have_applied |= error.reason.is_ambiguous();
            if !may_go_on(error.reason) {
                return Err(error.and(if may_have_applied {
                    MAY_HAVE_APPLIED
                } else {
                    NOT_APPLIED
                }));
            }
            match self.key.is_outdated() {
                true => self.plan_again().map_err(|error| error.and(MAY_HAVE_APPLIED))?,
                false => self.route.replace(&target),
            }
            self.cause = Some(error);
            match self.check_reachable() {
                Err(_) if may_have_applied => return Err(self.failure(self.route.votes())),
                reachable => reachable?,
            }
        }
    }

    /// Sends the coordinator's result to the other targets, and returns at the quorum.
    pub async fn finish(mut self, copy: &Replica) -> Result<()> {
        let write = Write::merge(&self.key.address, copy);
        loop {
            let has_quorum = self.spread(&write).await?;
            if self.key.is_outdated() {
                self.plan_again().map_err(|error| error.and(MAY_HAVE_APPLIED))?;
            } else if has_quorum {
                break;
            } else {
                return Err(self.failure(self.stored));
            }
        }
        if !self.sends.is_empty() {
            tokio::spawn(async move { while self.take_answer(&write).await {} });
        }
        Ok(())
    }

    /// Returns whether the quorum was met.
    async fn spread(&mut self, write: &Write) -> Result<bool> {
        for primary in self.key.view.primaries(&self.key.address)? {
            if self.route.targets.iter().all(|target| target.node != *primary) {
                self.key.node.note_missed_write(primary);
            }
        }
        for target in self.route.targets.clone() {
            match Some(&target) == self.coordinator.as_ref() {
                true => target.count_in(&mut self.stored),
                false => self.send(target, write),
            }
        }
        while !self.stored.into_iter().zip(self.needed).all(|(stored, needed)| stored.meets(needed))
        {
            if !self.take_answer(write).await {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn failure(&self, votes: ByRing<Votes>) -> Error {
        let error = self
            .require(votes)
            .err()
            .unwrap_or_else(|| Reason::QuorumNotMet.because("w is not met"));
        short(error, self.cause.clone()).and(MAY_HAVE_APPLIED)
    }

    /// Returns false when no answer is left to come.
    async fn take_answer(&mut self, write: &Write) -> bool {
        let Some((target, answer)) = self.sends.next().await else { return false };
        match answer {
            Ok(()) => target.count_in(&mut self.stored),
            Err(error) => {
                self.key.node.note_missed_write(target.hint_for.as_ref().unwrap_or(&target.node));
                self.cause = Some(error);
                if let Some(stand_in) = self.route.stand_in(&target) {
                    self.send(stand_in, write);
                }
            }
        }
        true
    }

    fn send(&mut self, target: Target, write: &Write) {
        let (key, sync) = (self.key.clone(), self.sync);
        let source =
            self.coordinator.clone().filter(|source| source.is_primary() && target.is_primary());
        let sent = key.node.write_one(&target.node, target.write(write.clone()), sync);
        self.sends.push(Box::pin(async move {
            let answer = match (sent.await, source) {
                (Err(error), Some(source)) if error.reason == Reason::StaleCopy => {
                    Box::pin(resend(&key, &source, &target, sync)).await
                }
                (answer, _) => answer.map(drop),
            };
            (target, answer)
        }));
    }
}

async fn resend(key: &Key, source: &Target, target: &Target, sync: bool) -> Result<()> {
    let mut attempt = 0;
    loop {
        let copy = key.read_at(source, false).await?.unwrap_or_default();
        match key.node.write_one(&target.node, Write::merge(&key.address, &copy), sync).await {
            Err(error) if error.reason == Reason::StaleCopy && attempt < REREADS => attempt += 1,
            answer => return answer.map(drop),
        }
        kv_rpc::reconcile::outlast_fence(attempt).await;
    }
}
