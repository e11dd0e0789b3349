//! Whole-cluster tests. Each starts its own processes.
#![expect(clippy::unwrap_used, reason = "helpers of tests may fail them too")]

mod anti_entropy;
mod availability;
mod backup;
mod clocks;
mod command_line;
mod deploy;
mod disk;
mod erasing;
mod expiry;
mod faults;
mod folds;
mod format;
mod indexes;
mod key_epochs;
mod manual;
mod membership;
mod objects;
mod properties;
mod reaping;
mod replication;
mod security;
mod serving;
mod status_page;

use std::time::Duration;

use ebb_tests::{now, seconds};
use proto::v1::{DeleteMode, Props, PutRequest};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ttl {
    Sweeper,
    Backend,
}

impl Ttl {
    /// This kind of TTL on, and the other off.
    fn of(self, length: i64) -> Props {
        let (sweeper, backend) = if self == Self::Sweeper { (length, 0) } else { (0, length) };
        Props {
            sweeper_object_ttl: seconds(sweeper),
            backend_object_ttl: seconds(backend),
            ..Props::default()
        }
    }

    fn name(self) -> String {
        format!("{self:?}")
    }
}

/// Runs a scenario for each kind of TTL, side by side.
async fn for_both_ttls(scenario: impl AsyncFn(Ttl)) {
    tokio::join!(scenario(Ttl::Sweeper), scenario(Ttl::Backend));
}

fn deleting(mode: DeleteMode) -> Props {
    Props { delete_mode: Some(mode.into()), ..Props::default() }
}

/// Makes a Put an import of something this many seconds old.
fn aged(put: &mut PutRequest, age: i64) {
    put.last_modified =
        proto::time::timestamp(now().minus(Duration::from_secs(age.unsigned_abs())));
}

fn on_all_replicas(put: &mut PutRequest) {
    put.w = Some("all".to_owned());
}
