//! The half of P14 that takes a whole history: each value that has gone was reported.

use std::collections::{BTreeMap, BTreeSet};

use super::checker::Violation;
use super::history::{Event, Op, Outcome, Quorum, Site};
use super::kinds::kind_of;

/// For when every key has had its final read.
pub fn check_none_unreported(events: &[Event], types: &[&str]) -> Result<(), Violation> {
    let (mut reported, mut removed, mut last) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    let done = || events.iter().filter(|event| event.outcome == Outcome::Done);
    for event in done().filter(|event| event.site != Site::Mirror) {
        match &event.op {
            Op::Reported { value, .. } => reported.extend([*value]),
            Op::Put { over: Some(basis), .. } | Op::Delete { over: Some(basis) } => {
                removed.extend(basis.values.iter().copied())
            }
            Op::Get { shown } if event.quorum == Quorum::Final => {
                last.insert(&event.place, shown);
            }
            _ => {}
        }
    }
    for put in
        done().filter(|event| event.site == Site::Main && types.contains(&event.place.bucket_type))
    {
        let (Op::Put { value, .. }, Some(shown)) = (&put.op, last.get(&put.place)) else {
            continue;
        };
        // A concurrent write hides it, and both stay stored.
        let may_be_hidden = !kind_of(put.place.bucket_type).allow_mult
            && !shown.is_empty()
            && !removed.contains(value);
        if !reported.contains(value) && !may_be_hidden && shown.iter().all(|(it, _)| it != value) {
            let what = format!("P14: value {value} has gone, and no event says so");
            return Err(Violation { place: put.place.clone(), what });
        }
    }
    Ok(())
}
