//! The processes of a cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Name;
use crate::cluster::schedule::Schedule;

/// The version of what members and peers say to each other: that of the package `ebb.internal`.
pub const PROTOCOL: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Gateway,
    Vnode,
    Aae,
    Sweeper,
    Control,
    Repl,
}

impl Role {
    pub const ALL: [Self; 6] =
        [Self::Gateway, Self::Vnode, Self::Aae, Self::Sweeper, Self::Control, Self::Repl];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Vnode => "vnode",
            Self::Aae => "aae",
            Self::Sweeper => "sweeper",
            Self::Control => "control",
            Self::Repl => "repl",
        }
    }
}

/// One process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub address: String,
    pub zone: String,
    pub roles: BTreeSet<Role>,
    pub version: String,
    pub raft_id: Option<u64>,
    /// The vnode that its AAE service belongs to.
    pub aae_of: Option<Name>,
    pub protocol: u32,
    /// Format 1 did not say.
    #[serde(default)]
    pub audit_retention: Option<Duration>,
    /// Likewise.
    #[serde(default)]
    pub erase_within: Option<Duration>,
    #[serde(default)]
    pub backups: Option<Schedule>,
}

impl Member {
    /// Whether it keeps data, and so stays a member while it is down.
    pub fn has_state(&self) -> bool {
        [Role::Vnode, Role::Control, Role::Aae].iter().any(|role| self.roles.contains(role))
    }
}
