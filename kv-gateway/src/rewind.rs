//! What a gateway does about a cluster whose time has run ahead; see [`kv_core::cluster::rewind`].

use kv_core::base::stamp::span_text;
use kv_core::cluster::blocker::Blocker;
use kv_core::control::Command;
use kv_core::{Reason, Result, Stamp, View, ensure};
use proto::time::timestamp;
use proto::v1;

use crate::Gateway;

const REMEDY: &str = "if the clocks are right now, run `ebb cluster rewind`";

fn lead(view: &View, now: Stamp) -> Option<String> {
    let whole_seconds =
        std::time::Duration::from_secs(view.time_ahead_of(now)?.since(now).as_secs());
    Some(format!("the cluster's time is {} ahead of its clocks", span_text(whole_seconds)))
}

/// A drop, a job or a change of TTL would be dated by one time and act by the other.
pub fn check_time(view: &View, now: Stamp) -> Result<()> {
    lead(view, now)
        .map_or(Ok(()), |lead| Err(Reason::ClockSkew.because(format!("{lead}; {REMEDY}"))))
}

impl Gateway {
    pub(crate) fn time_blocker(&self, view: &View) -> Option<Blocker> {
        let reason = lead(view, self.node.clock.now().ok()?)?
            + ", so writes are dated ahead, and expire late";
        Some(Blocker::new(
            &self.node.name,
            self.node.contact(&self.node.name).since,
            reason,
            REMEDY,
        ))
    }

    pub(crate) async fn set_time_back(
        &self,
        request: &v1::RewindRequest,
    ) -> Result<v1::RewindResponse> {
        let (view, to) = self.node.serving()?;
        let from = view.check_rewind(to)?;
        // One that is down may have the right time, or miss this rewind and meet the next.
        for name in view.topology.storage_nodes() {
            ensure!(
                self.node.is_storing(name),
                NotReady,
                "a rewind needs every storage node, and {name} is not serving"
            );
        }
        if !request.validate_only {
            self.administer(Command::Rewind(to)).await?;
        }
        let cancelled_job_ids = view.jobs.keys().map(ToString::to_string).collect();
        Ok(v1::RewindResponse { from: timestamp(from), to: timestamp(to), cancelled_job_ids })
    }
}
