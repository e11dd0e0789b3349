//! What a backup holds besides its checkpoints.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::audit::Span;
use crate::layout::ring::Ring;
use crate::policy::catalog::Catalog;
use crate::records::{encoding, format1};
use crate::{Name, Reason, Result, Stamp, ensure};

/// It is written last, so a directory that has it holds a whole backup.
pub const MANIFEST: &str = "manifest.json";
/// Names the backup that the directory belongs to, so that no other is mixed into it.
pub const CLAIM: &str = ".backup-id";
/// The audit trail, an event a line.
pub const TRAIL: &str = "audit.jsonl";
const CHECKSUM: &str = "checksum";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileSum {
    pub bytes: u64,
    /// In hexadecimal, as `xxhsum -H2` prints it.
    pub xxh128: String,
}

/// The files of one checkpoint, by name.
pub type Files = BTreeMap<String, FileSum>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u8,
    pub id: String,
    /// Every write acknowledged before this is in the backup.
    pub began: Stamp,
    /// Each of its nodes has a checkpoint, in a directory of the node's name.
    pub ring: Ring,
    pub catalog: Catalog,
    /// Format 1 listed none.
    #[serde(default)]
    pub files: BTreeMap<Name, Files>,
    /// Format 1 had no audit trail.
    #[serde(default)]
    pub audit: Span,
    /// Of [`TRAIL`], so that damage to a backup is not taken for a chain that was broken before.
    #[serde(default)]
    pub audit_file: Option<FileSum>,
}

fn checksum(json: &Value) -> Value {
    format!("{:016x}", encoding::digest(json)).into()
}

impl Manifest {
    pub fn to_json(&self) -> Vec<u8> {
        let mut json = serde_json::to_value(self).expect("metadata has only string keys");
        json[CHECKSUM] = checksum(&json);
        json.to_string().into_bytes()
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        let garbled =
            |error| Reason::Corrupt.because(format!("its {MANIFEST} is garbled ({error})"));
        let mut json: Value = serde_json::from_slice(bytes).map_err(garbled)?;
        let given = json.as_object_mut().and_then(|fields| fields.shift_remove(CHECKSUM));
        let format = json["format"].as_u64().unwrap_or_default();
        ensure!(
            encoding::is_readable(format),
            Corrupt,
            "it has format {format}, and this release reads formats up to {}",
            encoding::FORMAT
        );
        let is_intact = match given {
            Some(given) => given == checksum(&json),
            None => format == u64::from(format1::FORMAT),
        };
        ensure!(is_intact, Corrupt, "its {MANIFEST} has been changed");
        serde_json::from_value(json).map_err(garbled)
    }
}

/// What a store is asked to add to a backup: its checkpoint, unless the trail or the manifest is given.
#[derive(Clone, Debug)]
pub struct Request {
    pub id: String,
    pub directory: String,
    pub trail: Option<Span>,
    pub manifest: Option<Manifest>,
}
