//! The signed record of a purge.
//!
//! The signature is over the `receipt` member as compact JSON with sorted keys. So a document may
//! be indented or saved in any way, and no member may be added, repeated, changed or left out.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::base::signing::{PublicKey, SigningKey};
use crate::base::stamp::time_text;
use crate::cluster::backup::{Known, cluster_of};
use crate::cluster::job::{Job, JobState};
use crate::policy::filter::{Filter, Segments};
use crate::{Reason, Result, View, ensure};

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    pub cluster: String,
    pub public_key: String,
    pub job: String,
    pub requested_by: String,
    pub reason: String,
    pub requested_at: String,
    pub done_at: String,
    pub filter: HashedFilter,
    pub erased: u64,
    pub buckets: Vec<Erased>,
    pub erased_in_other_buckets: u64,
    pub written_since: u64,
    pub held: u64,
    pub holds: BTreeSet<String>,
    pub holders: Vec<Holder>,
    pub backups: Vec<OlderBackup>,
}

/// One that began before the purge was done, and had not gone when the receipt was issued.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OlderBackup {
    pub place: String,
    pub began_at: String,
    /// `None` if only an operator removes it.
    pub expires_at: Option<String>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HashedFilter {
    pub bucket_types: Vec<String>,
    /// `None` is all of them.
    pub bucket: Option<String>,
    pub salt: String,
    pub index: Option<String>,
    pub terms: BTreeSet<String>,
    pub keys: BTreeSet<String>,
    pub key_prefix: Option<String>,
    pub start_key: Option<String>,
    pub end_key: Option<String>,
    pub modified_from: Option<String>,
    pub modified_before: Option<String>,
    pub tree_size: Option<u32>,
    pub segments: Vec<u32>,
    pub left_by_holds: bool,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Erased {
    pub bucket: String,
    pub erased: u64,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Holder {
    pub name: String,
    pub clean_at: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    receipt: Receipt,
    signature: String,
}

impl HashedFilter {
    fn new(hashed: Filter, salt: &str) -> Self {
        let terms = hashed.terms().map(ToString::to_string).collect();
        let bucket_types = hashed.bucket_types().map(str::to_owned).collect();
        let segments = hashed.segments.map(|Segments { tree_size, ids }| (tree_size, ids));
        let (tree_size, segments) = segments.unzip();
        Self {
            bucket_types,
            bucket: hashed.scope.bucket,
            salt: salt.to_owned(),
            index: hashed.index.map(|entry| entry.name),
            terms,
            keys: hashed.listed_keys,
            key_prefix: hashed.key_prefix,
            start_key: hashed.start_key,
            end_key: hashed.end_key,
            modified_from: hashed.modified_from.map(time_text),
            modified_before: hashed.modified_before.map(time_text),
            tree_size,
            segments: segments.into_iter().flatten().collect(),
            left_by_holds: hashed.left_by_holds,
        }
    }

    /// Whether the purge was given each key and the index entry that `asked` has.
    pub fn has(&self, asked: &Filter) -> bool {
        let asked = Self::new(asked.hashed(&self.salt), &self.salt);
        let bounds = [
            (&asked.index, &self.index),
            (&asked.key_prefix, &self.key_prefix),
            (&asked.start_key, &self.start_key),
            (&asked.end_key, &self.end_key),
        ];
        bounds.into_iter().all(|(asked, given)| asked.is_none() || asked == given)
            && self.terms.is_superset(&asked.terms)
            && self.keys.is_superset(&asked.keys)
    }

    /// Whether it has a limit that `asked` has not, and so may have left some of that.
    pub fn is_narrower_than(&self, asked: &Filter) -> bool {
        let unasked = [
            self.index.is_some() && asked.index.is_none(),
            !self.keys.is_empty() && asked.listed_keys.is_empty(),
            self.key_prefix.is_some() && asked.key_prefix.is_none(),
            self.start_key.is_some() && asked.start_key.is_none(),
            self.end_key.is_some() && asked.end_key.is_none(),
            self.modified_from.is_some() || self.modified_before.is_some(),
            self.tree_size.is_some(),
            self.left_by_holds,
        ];
        unasked.contains(&true)
    }
}

impl Receipt {
    /// The document for a purge that is done.
    pub fn issue(job: &Job, view: &View, backups: &[Known], key: &SigningKey) -> Result<String> {
        let (id, Job { spec, progress, .. }) = (job.id, job.clone());
        ensure!(spec.task.is_purge(), NoReceipt, "job {id} is no purge, so it has no receipt");
        let salt = job.salt.as_ref().filter(|_| job.state == JobState::Done).ok_or_else(|| {
            Reason::NoReceipt.because(match job.state.has_ended() {
                true => format!("purge {id} ended before it was done; start it again"),
                false => format!("purge {id} is not done yet; wait for it"),
            })
        })?;
        let listed: u64 = progress.by_bucket.values().sum();
        let buckets = progress.by_bucket.into_iter();
        let holders = progress.clean.into_iter();
        let done_at = job.updated_at.max(spec.start);
        let older = |backup: &Known| OlderBackup {
            place: backup.place.to_string(),
            began_at: time_text(backup.began),
            expires_at: view.backup_schedule().and_then(|it| it.expiry(backup)).map(time_text),
        };
        // By the order of their commands, which no clock can blur.
        let holds_bytes = |backup: &&Known| {
            cluster_of(&backup.id) != view.topology.own_id() || backup.purges < progress.recorded_as
        };
        let receipt = Self {
            backups: backups.iter().filter(holds_bytes).map(older).collect(),
            cluster: view.topology.own_id().to_owned(),
            public_key: key.public().to_string(),
            job: id.to_string(),
            requested_by: spec.started_by,
            reason: spec.reason,
            requested_at: time_text(spec.start),
            done_at: time_text(done_at),
            filter: HashedFilter::new(spec.filter, salt),
            erased: progress.counts.changed,
            buckets: buckets.map(|(bucket, erased)| Erased { bucket, erased }).collect(),
            erased_in_other_buckets: progress.counts.changed.saturating_sub(listed),
            written_since: progress.written_since,
            held: progress.counts.held,
            holds: progress.holds,
            holders: holders
                .map(|(name, at)| Holder { name: name.to_string(), clean_at: time_text(at) })
                .collect(),
        };
        let document = Document { signature: key.sign(&signed_bytes(json(&receipt))), receipt };
        Ok(format!("{:#}", json(&document)))
    }

    /// The receipt in a document, unless that was changed or signed with another key.
    pub fn verify(document: &str, key: &PublicKey) -> Result<Result<Self, Forgery>> {
        let unreadable =
            |error| Reason::InvalidArgument.because(format!("it is not a receipt: {error}"));
        let Document { receipt, signature } = serde_json::from_str(document).map_err(unreadable)?;
        // As it was written: a member that is left out would otherwise pass for a null.
        let mut written: serde_json::Value = serde_json::from_str(document).map_err(unreadable)?;
        let signed = written.get_mut("receipt").map(serde_json::Value::take).unwrap_or_default();
        Ok(match key.has_signed(&signed_bytes(signed), &signature) {
            true => Ok(receipt),
            false if receipt.public_key == key.to_string() => Err(Forgery::Changed),
            false => Err(Forgery::OtherKey),
        })
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Forgery {
    #[error("it has been changed since it was signed")]
    Changed,
    #[error("it was not signed with this key; it names another")]
    OtherKey,
}

fn json(value: &impl Serialize) -> serde_json::Value {
    serde_json::to_value(value).expect("a receipt has no map")
}

fn signed_bytes(mut receipt: serde_json::Value) -> Vec<u8> {
    receipt.sort_all_objects();
    receipt.to_string().into_bytes()
}
