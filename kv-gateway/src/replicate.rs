//! The quorum write.
//!
//! 1. The first target coordinates, or this process's own store if the write suits any. Another is
//!    tried only if that one provably did nothing.
//! 2. Its result goes to the other targets. A fallback stands in for one that fails, and a copy
//!    that a reap has overtaken, or that lacks a value, is read from the coordinator again.
//!    A write that fsyncs goes to the coordinator again meanwhile, so that all fsync at once.
//! 3. The caller is answered at the quorum; the remaining sends go on by themselves.
//! 4. The stores that noted the write are told where it is. They owe it to the other primaries.
//!
//! A conditional write counts only the primaries that had seen no rival, and needs a majority of
//! them. Two majorities share a primary, so two rivals cannot both be acknowledged.
//! A write that has claimed its key goes to no other coordinator until it has claimed it for that one.
//!
//! While partitions move, the quorum is needed among the old owners and among the new; and if the
//! layout changes under a write, its result is sent again by the new one.
//!
//! Invariant: one request mints at most one write's dots.

use futures::future::BoxFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use kv_core::base::quorum::{Quorum, Votes};
use kv_core::replication::replica::Replica;
use kv_core::{Error, Name, Object, Reason, Result, Stamp};
use kv_replicas::Haste;
use proto::internal::write::Action;
use proto::internal::{Outcome, Write};

use crate::read::short;
use crate::route::{Asked, ByRing, Key, Route, Target};

pub const NOT_APPLIED: &str = "nothing was written";
pub const MAY_HAVE_APPLIED: &str = "the write may have applied";
const CONDITION_NEEDS: &str =
    "a conditional write needs a majority of the primaries to see no rival";
const REREADS: u32 = 4;

#[derive(Clone)]
pub struct Claimed {
    pub coordinator: Name,
    pub term_ends_at: Stamp,
}

/// A write on its way to the replicas of one key.
pub struct Replication {
    key: Key,
    route: Route,
    asked: Asked,
    needed: ByRing<Votes>,
    sync: bool,
    is_conditional: bool,
    /// The coordinator stores no Put from then on.
    pub write_before: Option<Stamp>,
    pub claimed: Option<Claimed>,
    /// Whether a coordinator has taken the write, or may have.
    may_have_applied: bool,
    /// The targets that have failed to coordinate.
    passed_over: Vec<Target>,
    /// The target that has the write already.
    coordinator: Option<Target>,
    /// The primary that a fresh copy is read from, under a later layout too.
    source: Option<Target>,
    stored: ByRing<Votes>,
    cause: Option<Error>,
    sends: FuturesUnordered<BoxFuture<'static, (Target, Result<Outcome>)>>,
    tickets: Vec<(Name, u64)>,
    /// The primaries that have the coordinator's result.
    stored_at: Vec<Name>,
    /// What they knew beyond it.
    news: Object,
}

impl Drop for Replication {
    fn drop(&mut self) {
        self.key
            .lanes
            .confirm(std::mem::take(&mut self.tickets), std::mem::take(&mut self.stored_at));
    }
}

impl Replication {
    /// Fails at once if too few nodes are up.
    pub fn plan(key: &Key, asked: Asked, sync: bool, is_conditional: bool) -> Result<Self> {
        let replication = Self::new(key.clone(), asked, sync, is_conditional);
        replication.check_reachable().map(|()| replication)
    }

    fn new(key: Key, asked: Asked, sync: bool, is_conditional: bool) -> Self {
        let of = |all: usize| {
            let (votes, majority) = (asked.of(all), Quorum::Majority.of(all));
            Votes {
                primaries: votes.primaries.max(if is_conditional { majority } else { 0 }),
                ..votes
            }
        };
        let other = key.view.topology.other_ring().map(|ring| ring.replicas(key.rules.props.n_val));
        Self {
            needed: [of(key.replicas()), other.map(|all| of(all).at_most(all)).unwrap_or_default()],
            route: key.write_route(),
            key,
            asked,
            sync,
            is_conditional,
            write_before: None,
            claimed: None,
            may_have_applied: false,
            passed_over: Vec::new(),
            coordinator: None,
            source: None,
            stored: ByRing::default(),
            cause: None,
            sends: FuturesUnordered::new(),
            tickets: Vec::new(),
            stored_at: Vec::new(),
            news: Object::default(),
        }
    }

    /// Starts again by the present layout.
    fn plan_again(&mut self) -> Result<()> {
        let mut key = self.key.clone();
        key.refresh()?;
        let old =
            std::mem::replace(self, Self::new(key, self.asked, self.sync, self.is_conditional));
        (self.write_before, self.claimed) = (old.write_before, old.claimed.clone());
        self.may_have_applied = old.may_have_applied;
        Ok(())
    }

    /// Goes by the nodes that are up now, and names the first to be asked.
    pub fn next_coordinator(&mut self) -> Result<Name> {
        let (passed_over, cause) = (std::mem::take(&mut self.passed_over), self.cause.take());
        self.plan_again().map_err(|error| self.unfinished(error))?;
        for target in &passed_over {
            if self.route.targets.contains(target) {
                self.route.replace(target);
            }
        }
        (self.passed_over, self.cause) = (passed_over, cause);
        self.check_reachable()?;
        self.first().map(|target| target.node)
    }

    fn first(&self) -> Result<Target> {
        let none = || self.unfinished(Reason::QuorumNotMet.because("no replica is up"));
        self.route.targets.first().cloned().ok_or_else(none)
    }

    /// Adds whether the write may have applied.
    pub fn unfinished(&self, error: Error) -> Error {
        let Error { reason, message } = error;
        let cause = message.strip_suffix(NOT_APPLIED).and_then(|it| it.strip_suffix("; "));
        let outcome = if self.may_have_applied { MAY_HAVE_APPLIED } else { NOT_APPLIED };
        reason.because(cause.unwrap_or(&message)).and(outcome)
    }

    fn term_ends_at(&self) -> Option<Stamp> {
        self.claimed.as_ref().filter(|_| self.is_conditional).map(|it| it.term_ends_at)
    }

    fn short(&self, error: Error) -> Error {
        match &self.cause {
            _ if !self.is_conditional => short(error, self.cause.clone()),
            Some(cause) => error.and(&format!("{CONDITION_NEEDS} ({cause})")),
            None => error.and(CONDITION_NEEDS),
        }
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
                _ => self.short(error),
            })
            .map_err(|error| self.unfinished(error))
    }

    /// For a write that suits any coordinator. A later Delete looks only at the first primary and a
    /// majority, so the write needs a majority too. A peer would be sent it twice.
    pub fn prefer_own_store(&mut self) {
        let (topology, own) = (&self.key.view.topology, &self.key.lanes.node.name);
        if self.needed[0].replicas >= Quorum::Majority.of(self.key.replicas())
            && topology.peers.is_empty()
            && topology.is_filled(own)
        {
            self.route.begin_at(own);
        }
    }

    fn write(&self, action: Action) -> Write {
        let Key { view, address, .. } = &self.key;
        let caller = view.catalog.feeds_on(address).next().map(|_| crate::tokens::caller_name());
        Write { caller: caller.unwrap_or_default(), ..Write::new(address, action) }
    }

    /// `None` if the key has to be claimed again first.
    pub async fn coordinate(
        &mut self,
        action: Action,
        wants_values: bool,
    ) -> Result<Option<Outcome>> {
        let limit = self.write_before.into_iter().chain(self.term_ends_at()).min();
        let write =
            Write { wants_values, write_before: limit.map(|it| it.0), ..self.write(action) };
        self.coordinate_while(write, |reason| reason.is_declined()).await
    }

    /// For a write that mints no dot, and so may be sent to any number of coordinators.
    pub async fn coordinate_idempotent(&mut self, action: Action) -> Result<Option<Outcome>> {
        let write = self.write(action);
        self.coordinate_while(write, |reason| reason.is_declined() || reason.is_ambiguous()).await
    }

    /// A proposal's vote, and a fallback's hints for the others, are not made a second time.
    fn syncs_later(&self, coordinator: &Target) -> bool {
        self.sync && self.needed[0].replicas > 1 && coordinator.is_primary() && !self.is_conditional
    }

    async fn coordinate_while(
        &mut self,
        write: Write,
        may_go_on: fn(Reason) -> bool,
    ) -> Result<Option<Outcome>> {
        self.coordinator = None;
        loop {
            let target = self.first()?;
            // A store that is full or damaged declines every Put, so all go to the same next one.
            let stands_aside = |it: &Error| matches!(it.reason, Reason::DiskFull | Reason::Corrupt);
            if self.claimed.as_ref().is_some_and(|it| it.coordinator != target.node)
                && !self.cause.as_ref().is_some_and(stands_aside)
            {
                return Ok(None);
            }
            let sync = self.sync && !self.syncs_later(&target);
            let error = match self
                .key
                .lanes
                .write(&target.node, target.write(write.clone()), sync, Haste::Needed)
                .await
            {
                Ok(outcome) => {
                    self.tickets.extend(outcome.ticket.map(|ticket| (target.node.clone(), ticket)));
                    (self.coordinator, self.may_have_applied) = (Some(target), true);
                    return Ok(Some(outcome));
                }
                Err(error) => error,
            };
            self.may_have_applied |= error.reason.is_ambiguous();
            if !may_go_on(error.reason) {
                return Err(self.unfinished(error));
            }
            if self.key.is_outdated() {
                self.plan_again().map_err(|error| self.unfinished(error))?;
            } else {
                self.route.replace(&target);
                self.passed_over.push(target);
            }
            self.cause = Some(error);
            self.check_reachable()?;
        }
    }

    /// Sends the coordinator's result to the other targets, and returns at the quorum, with a head of
    /// what that knows and the coordinator did not.
    pub async fn finish(mut self, copy: &Replica) -> Result<Object> {
        let action = if self.is_conditional { Action::Propose } else { Action::Merge };
        let write = self.write(action(copy.into()));
        let source = self.coordinator.clone().filter(Target::is_primary);
        loop {
            self.source.clone_from(&source);
            let has_quorum = self.spread(&write, copy).await;
            if self.key.is_outdated() {
                self.plan_again().map_err(|error| error.and(MAY_HAVE_APPLIED))?;
            } else if has_quorum {
                break;
            } else {
                return Err(self.failure(self.stored));
            }
        }
        if let Some(end) = self.term_ends_at() {
            let now = self.key.lanes.node.clock.now().map_err(|error| self.unfinished(error))?;
            let late = "a majority took too long to store the conditional write";
            kv_core::ensure!(now < end, QuorumNotMet, "{late}; {MAY_HAVE_APPLIED}");
        }
        let news = std::mem::take(&mut self.news);
        if !self.sends.is_empty() {
            tokio::spawn(async move { while self.take_answer(&write).await {} });
        }
        Ok(news)
    }

    /// Returns whether the quorum was met.
    async fn spread(&mut self, write: &Write, copy: &Replica) -> bool {
        for target in self.route.targets.clone() {
            match Some(&target) == self.coordinator.as_ref() {
                true if self.syncs_later(&target) => {
                    // If it has lost the value since, it refuses the head.
                    let head = Replica { object: copy.object.clone().into_head(), ..*copy };
                    self.send(target, &Write::merge(&self.key.address, &head), Haste::Needed);
                }
                true => self.count(&target, true),
                false => {
                    let (first, own) = (self.coordinator.as_ref(), &self.key.lanes.node.name);
                    let haste = self.route.haste(&target, first, own, self.needed[0]);
                    self.send(target, write, haste);
                }
            }
        }
        while !self.stored.into_iter().zip(self.needed).all(|(stored, needed)| stored.meets(needed))
        {
            if !self.take_answer(write).await {
                return false;
            }
        }
        true
    }

    fn count(&mut self, target: &Target, agrees: bool) {
        self.stored_at.extend(target.is_primary().then(|| target.node.clone()));
        match agrees {
            true => target.count_in(&mut self.stored),
            false => {
                self.cause =
                    Some(Reason::Conflict.because(format!("{} may have seen one", target.node)))
            }
        }
    }

    fn failure(&self, votes: ByRing<Votes>) -> Error {
        let error = self
            .require(votes)
            .err()
            .unwrap_or_else(|| Reason::QuorumNotMet.because("w is not met"));
        self.short(error).and(MAY_HAVE_APPLIED)
    }

    /// Returns false when no answer is left to come.
    async fn take_answer(&mut self, write: &Write) -> bool {
        let Some((target, answer)) = self.sends.next().await else { return false };
        match answer.and_then(|outcome| Ok((outcome.to_replica()?, outcome))) {
            Ok((news, outcome)) => {
                news.iter().for_each(|news| self.news.merge(&news.object));
                self.tickets.extend(outcome.ticket.map(|ticket| (target.node.clone(), ticket)));
                self.count(&target, !outcome.is_contradicted());
            }
            Err(error) => {
                self.cause = Some(error);
                if let Some(stand_in) = self.route.stand_in(&target) {
                    self.send(stand_in, write, Haste::Needed);
                }
            }
        }
        true
    }

    fn send(&mut self, target: Target, write: &Write, haste: Haste) {
        let (key, sync) = (self.key.clone(), self.sync);
        let coordinator =
            self.coordinator.as_ref().filter(|it| it.is_primary() && !self.syncs_later(it));
        let stored_at = coordinator.map(|target| target.node.to_string());
        // A later copy would say nothing of rivals.
        let source = self
            .source
            .clone()
            .filter(|it| it.node != target.node && target.is_primary() && !self.is_conditional);
        let sent = key.lanes.write(
            &target.node,
            target.write(Write { stored_at, ..write.clone() }),
            sync,
            haste,
        );
        self.sends.push(Box::pin(async move {
            let answer = match (sent.await, source) {
                (Err(error), Some(source)) if error.reason.wants_a_fresh_copy() => {
                    Box::pin(resend(&key, &source, &target, sync)).await
                }
                (answer, _) => answer,
            };
            (target, answer)
        }));
    }
}

async fn resend(key: &Key, source: &Target, target: &Target, sync: bool) -> Result<Outcome> {
    let mut attempt = 0;
    loop {
        let copy = key.read_at(source, false, Haste::Needed).await?.unwrap_or_default();
        match key
            .lanes
            .write(&target.node, Write::merge(&key.address, &copy), sync, Haste::Needed)
            .await
        {
            Err(error) if error.reason.wants_a_fresh_copy() && attempt < REREADS => attempt += 1,
            answer => return answer,
        }
        kv_replicas::reconcile::outlast_fence(attempt).await;
    }
}
