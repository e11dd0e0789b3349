//! The types and buckets that the workload uses.

use std::time::Duration;

use proto::v1::DeleteMode;

pub const INDEX: &str = "value";

/// Only the second is erased and dropped.
pub const BUCKETS: [&str; 2] = ["kept", "cleared"];

pub struct Kind {
    pub name: &'static str,
    pub allow_mult: bool,
    pub delete_mode: DeleteMode,
    pub sloppy_quorum: bool,
    /// Those that it changes between, starting with the first; each with whether it is the backend's.
    pub ttls: &'static [(u64, bool)],
}

const PLAIN: Kind = Kind {
    name: "plain",
    allow_mult: true,
    delete_mode: DeleteMode::Immediate,
    sloppy_quorum: true,
    ttls: &[],
};

pub const KINDS: [Kind; 6] = [
    PLAIN,
    Kind {
        name: "single",
        allow_mult: false,
        delete_mode: DeleteMode::Delayed,
        sloppy_quorum: false,
        ..PLAIN
    },
    Kind { name: "keep", delete_mode: DeleteMode::Keep, sloppy_quorum: false, ..PLAIN },
    Kind { name: "records", ttls: &[(3600, false)], ..PLAIN },
    Kind {
        name: "swept",
        sloppy_quorum: false,
        ttls: &[(12, false), (5, false), (8, true)],
        ..PLAIN
    },
    Kind { name: "sessions", allow_mult: false, ttls: &[(10, true), (4, true)], ..PLAIN },
];

pub fn kind_of(name: &str) -> &'static Kind {
    KINDS.iter().find(|kind| kind.name == name).unwrap()
}

/// Shorter than that of any type.
pub const OWN_TTL: Duration = Duration::from_secs(3);

/// A fifth of the values have one, but none that a conditional write races for.
pub fn own_ttl(key: &str, value: u64) -> Option<Duration> {
    (key.starts_with('k') && value.is_multiple_of(5)).then_some(OWN_TTL)
}
