//! What holds work up, as the status shows it.

use serde::{Deserialize, Serialize};

use crate::{Name, Stamp};

/// Something that holds work up, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub holder: Name,
    pub reason: String,
    pub since: Stamp,
    pub remedy: String,
}

impl Blocker {
    pub fn new(
        holder: &Name,
        since: Stamp,
        reason: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { holder: holder.clone(), since, reason: reason.into(), remedy: remedy.into() }
    }

    /// A peer cluster's own blocker, as it is shown here.
    pub fn at_peer(self, peer: &Name) -> Self {
        Self {
            reason: format!("it is held up by {}: {}", self.holder, self.reason),
            remedy: format!("at {peer}: {}", self.remedy),
            holder: peer.clone(),
            ..self
        }
    }

    /// A blocker that was there before keeps its date.
    pub fn keep_dates(blockers: &mut [Self], before: &[Self]) {
        for blocker in blockers {
            let same = before
                .iter()
                .find(|old| old.holder == blocker.holder && old.remedy == blocker.remedy);
            blocker.since = same.map_or(blocker.since, |old| old.since);
        }
    }

    pub fn notes(holder: &Name, target: &str, oldest: Stamp) -> Self {
        let reason = format!("it owes {target} writes that {target} has missed");
        let remedy = format!("keep {target} up and reachable from {holder}, with room on its disk");
        Self::new(holder, oldest, reason, remedy)
    }

    pub fn hints(holder: &Name, target: &str, oldest: Stamp) -> Self {
        let reason = format!("it holds writes for {target} that have not been handed over");
        Self::new(holder, oldest, reason, format!("keep {target} up and reachable from {holder}"))
    }
}
