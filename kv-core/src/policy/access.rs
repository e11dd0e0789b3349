//! Who may do what.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::{Result, ensure};

/// Each role may do all that the one before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Reader,
    Writer,
    Admin,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reader => "reader",
            Self::Writer => "writer",
            Self::Admin => "admin",
        }
    }
}

/// What a call asks of its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    pub role: Role,
    /// Whether it acts on the cluster as a whole, which a token for some types may not.
    pub every_type: bool,
}

impl Need {
    /// By a method's name. One that is not listed needs the most.
    pub fn of(method: &str) -> Self {
        let (role, every_type) = match method {
            "Get" | "BatchGet" | "Query" | "InspectKey" | "GetType" | "GetBucket" | "ListTypes"
            | "ListBuckets" | "ObjectStats" | "FindKeys" | "FindTombs" | "FetchClocksRange"
            | "MergeTreeRange" | "GetJob" | "WaitJob" | "ListJobs" | "ListSweeps" | "ListHolds"
            | "GetReceipt" | "GetSigningKey" | "GetTime" | "ListFeeds" | "ReadFeed" => {
                (Role::Reader, false)
            }
            "GetStatus" | "SafeToStop" | "ListPeers" | "MergeRootNval" | "MergeBranchNval"
            | "FetchClocksNval" | "ListEvents" | "ListBackups" => (Role::Reader, true),
            "Put" | "BatchPut" | "Touch" | "Delete" | "BatchDelete" | "AckFeed" => {
                (Role::Writer, false)
            }
            "CreateType" | "DeleteType" | "UpdateType" | "UpdateBucket" | "DropBucket"
            | "EraseKeys" | "ReapTombs" | "RepairKeysRange" | "ReplKeysRange" | "PauseJob"
            | "ResumeJob" | "CancelJob" | "PlaceHold" | "ReleaseHold" | "UndoJob"
            | "FinalizeJob" | "CreateFeed" | "DeleteFeed" => (Role::Admin, false),
            _ => (Role::Admin, true),
        };
        Self { role, every_type }
    }
}

/// Whoever holds a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub name: String,
    pub role: Role,
    /// `None` is all of them.
    pub types: Option<BTreeSet<String>>,
}

impl Caller {
    /// The caller of a gateway that has no tokens.
    pub const ANYONE: Self = Self { name: String::new(), role: Role::Admin, types: None };

    pub fn check(&self, need: Need) -> Result<()> {
        let (name, has, needs) = (&self.name, self.role.name(), need.role.name());
        ensure!(
            self.role >= need.role,
            PermissionDenied,
            "the token of {name} has the {has} role, and this call needs {needs}"
        );
        self.check_type(None).or_else(|error| if need.every_type { Err(error) } else { Ok(()) })
    }

    /// `None` stands for the whole cluster.
    pub fn check_type(&self, bucket_type: Option<&str>) -> Result<()> {
        let Some(types) = &self.types else { return Ok(()) };
        ensure!(
            bucket_type
                .is_some_and(|name| types.contains(crate::records::address::type_or_default(name))),
            PermissionDenied,
            "the token of {} is limited to the types {}",
            self.name,
            Vec::from_iter(types.iter().map(String::as_str)).join(", ")
        );
        Ok(())
    }
}
