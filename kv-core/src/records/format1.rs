//! Heads as format 1 stored them. Each stored value names its format, so an old one is read where
//! it lies, and takes the present format when it is next written.

use std::time::Duration;

use serde::Deserialize;

use crate::records::object::Stamps;
use crate::records::vector::{Dot, VersionVector};
use crate::{Object, Sibling, Stamp};

pub const FORMAT: u8 = 1;

/// `written_at` and `last_modified`.
type Times = (Stamp, Stamp);

#[derive(Deserialize)]
pub(crate) struct Head {
    vector: VersionVector,
    times: Times,
    deleted_before: Stamp,
    siblings: Vec<(Dot, Times, Option<Duration>, u32)>,
}

impl From<Head> for Object {
    fn from(Head { vector, times, deleted_before, siblings }: Head) -> Self {
        let stamps =
            |(written_at, last_modified)| Stamps { written_at, last_modified, touched_at: None };
        let sibling = |(dot, times, ttl, value_bytes)| Sibling {
            dot,
            stamps: stamps(times),
            ttl,
            value_bytes,
            ..Sibling::default()
        };
        let siblings = siblings.into_iter().map(sibling).collect();
        Self { vector, stamps: stamps(times), deleted_before, siblings, ..Self::default() }
    }
}
