//! The column families, and what compaction removes from each.

use std::sync::Arc;

use kv_cluster::Node;
use kv_core::layout::keys;
use kv_core::policy::expiry::Agreed;
use kv_core::records::encoding::decode_head;
use kv_core::{Object, Result, Rules, View};
use kv_store::{Family, FamilySpec, Removes};

pub const MAIN: Family = "main";
/// Objects written under `backend_object_ttl`: short lives are kept apart from long ones, so that
/// compacting them away rewrites little else.
pub const EXPIRING: Family = "expiring";
/// A record is in one of these, chosen at each write. So a TTL can change kind at any time.
pub const OBJECTS: &[Family] = &[MAIN, EXPIRING];
pub const INDEX: Family = "index";
/// The heads of tombstones, by time.
pub const TOMBSTONES: Family = "tombstones";
/// The records that have a value which expires before they do, by time.
pub const DEADLINES: Family = "deadlines";
pub const HINTS: Family = "hints";
/// The keys that other members may lack a write of.
pub const NOTES: Family = "notes";
/// What feeds are to be told of each version, once it has gone.
pub const WATCHES: Family = "watches";
/// When to look at those.
pub const TIMERS: Family = "timers";
pub const LOG: Family = "log";
pub const LEDGERS: Family = "ledgers";
/// The families whose keys start with their bucket.
pub const DATA: &[Family] = &[MAIN, EXPIRING, INDEX, DEADLINES, TOMBSTONES];

/// The rules for the keys with the prefix of a bucket, or of a type.
pub fn rules_of<'a>(view: &'a View, prefix: &[u8]) -> Result<&'a Rules> {
    let (bucket_type, rest) = keys::split_name(prefix)?;
    let bucket = (!rest.is_empty()).then(|| keys::split_name(rest)).transpose()?;
    Ok(view.catalog.rules(bucket_type, bucket.map(|(bucket, _)| bucket))?)
}

type Rule = fn(&Rules, &Object, Agreed) -> bool;

pub fn families(node: &Arc<Node>) -> Vec<FamilySpec> {
    let records = |name, filter| FamilySpec {
        name,
        point_reads: true,
        holds_values: true,
        expiring: name == EXPIRING,
        filter,
    };
    let derived = |name, filter| FamilySpec { filter, ..FamilySpec::named(name) };
    let filter = |rule: Rule, skip_name| Some(filter(node.clone(), rule, skip_name));

    vec![
        records(MAIN, filter(Rules::compaction_removes, false)),
        records(EXPIRING, filter(Rules::compaction_removes, false)),
        records(HINTS, filter(Rules::is_spent, true)),
        // An entry can outlive a record that compaction took, so it goes under either kind of TTL.
        derived(INDEX, filter(Rules::is_spent, false)),
        derived(DEADLINES, filter(Rules::is_spent, false)),
        derived(TOMBSTONES, filter(Rules::compaction_removes, false)),
        derived(NOTES, None),
        FamilySpec { point_reads: true, ..derived(WATCHES, None) },
        derived(TIMERS, None),
        derived(LOG, None),
        derived(LEDGERS, None),
    ]
}

/// A filter for values that start with a head. One compaction goes by one view.
fn filter(node: Arc<Node>, rule: Rule, skip_name: bool) -> Removes {
    let removes = move |view: &View, key: &[u8], value: &[u8]| -> Result<bool> {
        let key = if skip_name { keys::split_name(key)?.1 } else { key };
        let (bucket_type, bucket, _) = keys::split_bucket(key)?;
        let rules = view.catalog.rules(bucket_type, Some(bucket))?;
        if rules.expiry == kv_core::policy::expiry::Expiry::default() {
            return Ok(false);
        }
        let head = decode_head(value)?;
        let is_spared = || rules.may_come_to_be_pinned(bucket, &head);
        Ok(rule(rules, &head, view.agreed()) && !is_spared())
    };
    Arc::new(move || {
        let view = node.view();
        // What cannot be judged, such as a type that this view lacks, is kept.
        Box::new(move |key, value| removes(&view, key, value).unwrap_or(false))
    })
}
