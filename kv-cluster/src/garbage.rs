//! How a node stands against `storage.erase_within`.

use kv_core::Stamp;
use kv_core::base::limits::TTL_MAX;
use kv_core::policy::erasure::Deadline;

use crate::node::Node;

impl Node {
    pub fn deadline(&self) -> Deadline {
        Deadline(self.report.read().member.erase_within.unwrap_or(TTL_MAX))
    }

    /// Says since when a directory has held garbage, and shows a blocker if that is too long.
    pub fn report_garbage(&self, directory: &'static str, since: Option<Stamp>, remedy: &str) {
        let (since, topic) = (since.unwrap_or(Stamp::MAX), format!("garbage in {directory}"));
        self.garbage_since.lock().insert(directory, since);
        if self.clock.unchecked().since(since) > self.deadline().0 {
            let reason = format!("{directory}/ holds dead data beyond storage.erase_within");
            self.report_trouble(&topic, reason, remedy);
        } else {
            self.clear_trouble(&topic);
        }
    }
}
