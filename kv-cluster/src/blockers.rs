//! Who holds work up, since when, and what an operator can do about it.

use std::time::Duration;

use kv_core::base::shell::quoted;
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::clock_guard::Verdict;
use kv_core::{Name, View};

use crate::node::Node;

/// A hint or a note that is younger than this is simply on its way.
const HINT_PATIENCE: Duration = Duration::from_secs(5);

impl Node {
    /// Why a member does not serve, if it does not.
    pub fn member_blocker(&self, name: &Name) -> Option<Blocker> {
        let contact = self.contact(name);
        let blocker =
            |reason, remedy: String| Some(Blocker::new(name, contact.since, reason, remedy));
        match contact.current() {
            None => blocker(
                "it is down",
                format!(
                    "start {name}, with an empty data directory if its disk is lost; or evict it \
                     with `ebb cluster plan --evict {}`, and commit that plan",
                    quoted(name)
                ),
            ),
            Some(report) if report.clock_verdict == Verdict::Skewed => blocker(
                "its clock is further than max_clock_offset from the others'",
                format!("correct the clock of {name}; it returns by itself"),
            ),
            Some(report) if !report.is_serving() => blocker(
                "it has not joined, or no majority vouches for its clock",
                format!("see that {name} can reach the other members, and that their clocks agree"),
            ),
            Some(_) => None,
        }
    }

    /// Why a storage node cannot take part in a job or a reap, if it cannot.
    pub fn store_blocker(&self, name: &Name, view: &View) -> Option<Blocker> {
        if let Some(mut blocker) = self.member_blocker(name) {
            // Its last committed mark dates an outage even for a node that started later.
            let last_heard = view.times.marks.get(name).and_then(|marks| marks.durable.known());
            blocker.since = last_heard.unwrap_or(blocker.since);
            blocker.reason += ", so no tombstone is reaped and no job can cover its replicas";
            return Some(blocker);
        }
        let contact = self.contact(name);
        if !self.is_storing(name) {
            let trouble =
                contact.current().and_then(|report| report.troubles.get("store").cloned());
            return trouble.or(Some(Blocker::new(
                name,
                contact.since,
                "its store is opening",
                "wait",
            )));
        }
        let since = view.topology.stores.get(name)?.unfilled_since?;
        let remedy = "wait, and keep the other storage nodes up";
        Some(Blocker::new(name, since, "its store is being refilled", remedy))
    }

    pub fn store_blockers(&self, view: &View) -> Vec<Blocker> {
        view.topology.storage_nodes().filter_map(|name| self.store_blocker(name, view)).collect()
    }

    pub fn transfer_blocker(&self, view: &View) -> Option<Blocker> {
        let job = view.jobs.get(&view.topology.transfer.as_ref()?.job)?;
        let (holder, id) = (job.holder.as_ref().unwrap_or(&self.name), job.id);
        let reason = "partitions are moving, so no tombstone is reaped and no other job ends";
        let remedy = format!("wait for job {id}; `ebb job get {id}` shows how it stands");
        Some(Blocker::new(holder, job.spec.start, reason, remedy))
    }

    /// The missed writes that are not simply on their way.
    pub fn debt_blockers(&self, view: &View) -> Vec<Blocker> {
        let (overdue, mut blockers) = (self.clock.unchecked().minus(HINT_PATIENCE), Vec::new());
        for name in view.topology.storage_nodes() {
            let contact = self.contact(name);
            let stores = contact.current().and_then(|report| report.store.as_ref());
            let waiting =
                stores.iter().flat_map(|store| &store.notes).filter(|(_, at)| **at < overdue);
            blockers.extend(waiting.map(|(target, oldest)| Blocker::notes(name, target, *oldest)));
        }
        blockers
    }

    /// What keeps the settled time from advancing.
    pub fn reap_blockers(&self, view: &View) -> Vec<Blocker> {
        let overdue = self.clock.unchecked().minus(HINT_PATIENCE);
        let mut blockers = self.store_blockers(view);
        blockers.extend(self.transfer_blocker(view));
        for name in view.topology.storage_nodes() {
            let contact = self.contact(name);
            let stores = contact.current().and_then(|report| report.store.as_ref());
            let hints = stores.iter().flat_map(|store| &store.hints);
            let waiting = hints.filter(|(_, oldest)| **oldest < overdue);
            blockers.extend(waiting.map(|(target, oldest)| Blocker::hints(name, target, *oldest)));
        }
        blockers
    }
}
