//! What clients did and saw, by the harness's clock.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use kv_core::Stamp;
use parking_lot::Mutex;

/// Every Put writes a value of its own.
pub type Value = u64;

/// A key; with an empty key a bucket, and with an empty bucket a type.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub bucket_type: &'static str,
    pub bucket: &'static str,
    pub key: String,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.bucket_type, self.bucket, self.key)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// The cluster said that nothing was written.
    Refused,
    /// It may have applied, or may yet.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quorum {
    /// Default quorums, or a call to another cluster.
    Sloppy,
    /// A majority of primaries, so each such read meets each such write.
    Strict,
    /// A fold while every member is ready, which meets every write of its own cluster.
    Fold,
    /// A read after healing, which meets every write.
    Final,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Main,
    /// Linked with the main cluster both ways.
    Peer,
    /// The peer sends to it, and it sends to nobody.
    Mirror,
}

/// The read whose context a write carried.
#[derive(Clone, Debug)]
pub struct Basis {
    pub values: Vec<Value>,
}

/// What a hold is on, in all buckets of a type.
#[derive(Clone, Debug)]
pub enum Cover {
    Keys(RangeInclusive<String>),
    /// By their index entries.
    Values(RangeInclusive<Value>),
}

#[derive(Clone, Debug)]
pub enum Op {
    Put {
        value: Value,
        over: Option<Basis>,
    },
    Delete {
        over: Option<Basis>,
    },
    /// With the values that it is known to have renewed.
    Touch {
        values: Vec<Value>,
    },
    /// Conditional writes that had all read the same.
    Race {
        acknowledged: usize,
    },
    /// The keys that a fold found live.
    Found {
        keys: Vec<String>,
    },
    /// Each value with its `last_modified`.
    Get {
        shown: Vec<(Value, Stamp)>,
    },
    /// A query named the key for this value.
    Listed {
        value: Value,
    },
    /// The main cluster's feed had an event for this value.
    Reported {
        value: Value,
        id: String,
        cause: proto::v1::EventCause,
    },
    /// An erase, a purge or a drop, which takes nothing written after `up_to`. It ends when its job is done.
    Clear {
        up_to: Stamp,
        /// Whether what it passes over stays after the hold's release.
        is_erase: bool,
    },
    /// A drop or a shorter TTL that was undone. It ends when the undo's job is done.
    Undone {
        ttl: Option<u64>,
    },
    /// It ends when the hold is in force.
    Hold {
        cover: Cover,
        /// From the call that releases it until its job is done.
        release: RangeInclusive<Stamp>,
    },
    /// It ends when its job is done.
    SetTtl {
        seconds: u64,
    },
}

#[derive(Clone, Debug)]
pub struct Event {
    pub place: Place,
    pub op: Op,
    pub began: Stamp,
    pub ended: Stamp,
    pub outcome: Outcome,
    pub quorum: Quorum,
    pub site: Site,
    pub gateway: String,
}

impl Event {
    pub fn bears_on(&self, key: &Place) -> bool {
        let Place { bucket_type, bucket, key: own } = &self.place;
        *bucket_type == key.bucket_type
            && (bucket.is_empty() || *bucket == key.bucket)
            && (own.is_empty() || *own == key.key)
    }
}

#[derive(Default)]
pub struct History(Mutex<Vec<Event>>);

impl History {
    /// Returns the event's number.
    pub fn record(&self, event: Event) -> usize {
        let mut events = self.0.lock();
        events.push(event);
        events.len() - 1
    }

    pub fn amend(&self, number: usize, edit: impl FnOnce(&mut Event)) {
        edit(&mut self.0.lock()[number]);
    }

    pub fn events(&self) -> Vec<Event> {
        self.0.lock().clone()
    }
}

pub fn time(stamp: Stamp) -> String {
    proto::time::timestamp(stamp).map(|time| time.to_string()).unwrap_or_default()
}

pub fn save<'a>(path: &Path, events: impl Iterator<Item = &'a Event>) {
    let line = |Event { place, op, began, ended, outcome, quorum, gateway, .. }: &Event| {
        let took = ended.since(*began);
        format!("{} +{took:.2?} {gateway} {place} {quorum:?} {op:?} {outcome:?}\n", time(*began))
    };
    std::fs::write(path, events.map(line).collect::<String>()).unwrap();
}
