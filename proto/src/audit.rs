//! The audit trail's events.

use kv_core::cluster::audit::{Event, Link};
use kv_core::{Error, Result};

use crate::time::{stamp, timestamp};
use crate::v1;

macro_rules! alike_but_for_at {
    ($($field:ident),*) => {
        impl From<Event> for v1::AuditEvent {
            fn from(Event { at, $($field),* }: Event) -> Self {
                Self { at: timestamp(at), $($field),* }
            }
        }

        impl TryFrom<v1::AuditEvent> for Event {
            type Error = Error;

            fn try_from(v1::AuditEvent { at, $($field),* }: v1::AuditEvent) -> Result<Self> {
                Ok(Self { at: stamp("at", at)?.unwrap_or_default(), $($field),* })
            }
        }
    };
}

alike_but_for_at! {
    sequence, actor, kind, call, outcome, bucket_type, bucket, job_id, reason, details, before,
    after, counts, previous_hash, hash
}

impl From<Link> for v1::AuditLink {
    fn from(Link { sequence, hash }: Link) -> Self {
        Self { sequence, hash }
    }
}

impl From<v1::AuditLink> for Link {
    fn from(v1::AuditLink { sequence, hash }: v1::AuditLink) -> Self {
        Self { sequence, hash }
    }
}
