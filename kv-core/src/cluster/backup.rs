//! What a backup says of itself, and what a cluster knows of its backups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::audit::Span;
use crate::cluster::job::{JobId, JobSpec};
use crate::cluster::peer::ClusterId;
use crate::cluster::place::Place;
use crate::cluster::purges::Purge;
use crate::cluster::rewind::Rewound;
use crate::cluster::schedule::Schedule;
use crate::layout::ring::{Partition, Ring};
use crate::policy::catalog::Catalog;
use crate::records::{encoding, format1};
use crate::{Reason, Result, Stamp, View, ensure};

/// It is written last, so a directory that has it holds a whole backup.
pub const MANIFEST: &str = "manifest.json";
/// Names the backup that the directory belongs to, so that no other is mixed into it.
pub const CLAIM: &str = ".backup-id";
/// The directory that a place keeps its ledgers in.
pub const LEDGERS: &str = "ebb-ledger";
const CHECKSUM: &str = "checksum";

/// A file that is named by the SHA-256 of what it holds, and so never changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    /// Its directory: in the backup that of a node, in a pool that of the backup which sent it.
    pub home: String,
    pub name: String,
    /// The storage's ETag, by which a later backup sees that the file is still as it was sent.
    pub tag: String,
}

/// One partition of the types that have one `n_val`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub n_val: u32,
    pub partition: Partition,
    pub listing: Stored,
    pub objects: u64,
    pub bytes: u64,
    /// Of files that the repository did not have.
    pub bytes_sent: u64,
}

/// The audit trail, in files of JSON Lines.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrailCopy {
    pub span: Span,
    pub files: Vec<Stored>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    pub lineage: ClusterId,
    pub ledger: Place,
    /// How many purges its cluster had recorded when it began. It holds nothing that those took.
    pub purges: u64,
    /// Its cluster's, so that a restored one writes purges to the other ledgers too.
    pub register: Register,
    /// The clusters that shared data with its own.
    pub kin: BTreeSet<ClusterId>,
    /// The fingerprint of the key that it is encrypted with.
    pub key: Option<String>,
    /// Whether its files are in its repository's pool, and not in its own directory.
    pub is_pooled: bool,
    pub parts: Vec<Part>,
    pub trail: TrailCopy,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u8,
    pub id: String,
    /// Every write acknowledged before this is in the backup.
    pub began: Stamp,
    pub ring: Ring,
    pub catalog: Catalog,
    /// Format 1 has none. Instead, each node has a RocksDB checkpoint in a directory of its name.
    #[serde(default)]
    pub contents: Option<Contents>,
}

pub fn id_of(cluster: &str, job: u64) -> String {
    format!("{cluster}-{job}")
}

pub fn cluster_of(id: &str) -> &str {
    id.split('-').next().unwrap_or_default()
}

pub fn job_of(id: &str) -> Option<u64> {
    id.split_once('-')?.1.parse().ok()
}

fn checksum(json: &Value) -> Value {
    format!("{:016x}", encoding::digest(json)).into()
}

/// A JSON object with a checksum in it.
pub fn to_document(value: &impl Serialize) -> Vec<u8> {
    let mut json = serde_json::to_value(value).expect("metadata has only string keys");
    json[CHECKSUM] = checksum(&json);
    json.to_string().into_bytes()
}

pub fn from_document<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T> {
    let garbled = |error| Reason::InvalidArgument.because(format!("{name} is garbled ({error})"));
    let mut json: Value = serde_json::from_slice(bytes).map_err(garbled)?;
    let given = json.as_object_mut().and_then(|fields| fields.shift_remove(CHECKSUM));
    let format = json["format"].as_u64().unwrap_or(encoding::FORMAT.into());
    ensure!(
        encoding::is_readable(format),
        InvalidArgument,
        "{name} has format {format}, and this release reads formats up to {}",
        encoding::FORMAT
    );
    let is_intact = match given {
        Some(given) => given == checksum(&json),
        None => format == u64::from(format1::FORMAT),
    };
    ensure!(is_intact, InvalidArgument, "{name} has been changed");
    serde_json::from_value(json).map_err(garbled)
}

/// A backup that has begun, and may hold data from then on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Known {
    pub id: String,
    pub lineage: ClusterId,
    pub place: Place,
    pub ledger: Place,
    pub began: Stamp,
    /// As in [`Contents`].
    pub purges: u64,
    pub is_whole: bool,
    /// The last that its cluster had had.
    pub rewound: Rewound,
}

impl Known {
    /// The backup that a job is about to begin.
    pub fn of(job: JobId, spec: &JobSpec, view: &View, register: &Register) -> Result<Self> {
        let cluster = view.topology.own_id();
        Ok(Self {
            id: id_of(cluster, job),
            lineage: register.lineage(cluster).to_owned(),
            place: spec.place()?,
            ledger: spec.ledger_place()?,
            began: spec.start,
            rewound: view.rewound(),
            ..Self::default()
        })
    }
}

/// The control plane's record of backups and ledgers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Register {
    /// The id of the first of the clusters that were restored one from another. They share a ledger.
    pub lineage: Option<ClusterId>,
    /// Each with the number of the first purge that it must have.
    pub ledgers: BTreeMap<Place, u64>,
    /// Oldest first.
    pub backups: Vec<Known>,
    /// The number of the last purge that this cluster has recorded.
    pub purges: u64,
}

impl Register {
    pub fn lineage<'a>(&'a self, cluster: &'a str) -> &'a str {
        self.lineage.as_deref().unwrap_or(cluster)
    }

    /// The backup that the next one in a repository builds on.
    pub fn base_in(&self, repository: &Place, cluster: &str) -> Option<&Known> {
        self.backups.iter().rfind(|it| {
            it.is_whole && it.place.parent() == *repository && cluster_of(&it.id) == cluster
        })
    }

    /// The ledger that an operator means by its place, its directory or one of its backups.
    pub fn ledger_meant_by(&self, place: &Place) -> Result<Place> {
        let has_it = |it: &&Known| it.place == *place || it.place.parent() == *place;
        let named = Some(ledger_at(place)).filter(|it| self.ledgers.contains_key(it));
        named.or_else(|| Some(self.backups.iter().rfind(has_it)?.ledger.clone())).ok_or_else(|| {
            Reason::NoLedger.because(format!(
                "this cluster keeps no ledger at {place}; ListBackups or `ebb backup list` shows those that it has"
            ))
        })
    }
}

/// A ledger may be named by the place that it is in, or by its own directory there.
pub fn ledger_at(place: &Place) -> Place {
    if place.name() == LEDGERS { place.parent() } else { place.clone() }
}

impl Schedule {
    pub fn expiry(&self, backup: &Known) -> Option<Stamp> {
        (backup.place.parent() == self.repository).then(|| backup.began.plus(self.keep))
    }
}

/// A new backup's place in a repository.
pub fn place_in(repository: &Place, now: Stamp, random: u64) -> Place {
    let time = jiff::Timestamp::from_microsecond(now.0).unwrap_or_default();
    repository.child(&format!("{}-{:06x}", time.strftime("%Y%m%dT%H%M%SZ"), random >> 40))
}

/// What a restored cluster takes over, so that no later restore or import undoes a purge.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Legacy {
    pub register: Register,
    pub purges: Vec<Arc<Purge>>,
    pub kin: BTreeSet<ClusterId>,
}

/// What a cluster is formed from, when its stores have been restored. A manifest of format 1 reads
/// as one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seed {
    /// The backup's.
    pub id: String,
    pub ring: Ring,
    pub catalog: Catalog,
    #[serde(default)]
    pub audit: Span,
    #[serde(default)]
    pub legacy: Legacy,
}

impl Seed {
    /// Members that were restored apart form a cluster only if they have the same. Otherwise one
    /// might lack its share of the data, or hold what a purge has taken from the others.
    pub fn mark(&self) -> String {
        format!("{}/{:016x}", self.id, encoding::digest(&(&self.ring, &self.legacy.purges)))
    }
}
