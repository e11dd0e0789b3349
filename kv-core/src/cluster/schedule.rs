//! When backups are taken, and for how long they are kept.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::place::Place;

/// A member's settings `backup.repository`, `backup.every` and `backup.keep`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    pub repository: Place,
    /// Zero if backups are only taken on request.
    pub every: Duration,
    pub keep: Duration,
}
