//! Objects, siblings, terms and writes.

use std::time::Duration;

use kv_core::base::stamp::micros;
use kv_core::records::encoding::{decode_head, decode_object, encode, encode_object};
use kv_core::records::index::{IndexEntry, Term};
use kv_core::replication::replica::Replica;
use kv_core::replication::write::{Condition, Put};
use kv_core::{Address, Error, Object, Reason, Result, Rules, Sibling, Stamp};

use crate::time::timestamp;
use crate::wire::Wire;
use crate::{internal, v1};

impl From<Term> for v1::Term {
    fn from(term: Term) -> Self {
        let kind = match term {
            Term::Text(text) => v1::term::Kind::Text(text),
            Term::Number(number) => v1::term::Kind::Number(number),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<v1::Term> for Term {
    type Error = Error;

    fn try_from(term: v1::Term) -> Result<Self> {
        match term.kind {
            Some(v1::term::Kind::Text(text)) => Ok(Self::Text(text)),
            Some(v1::term::Kind::Number(number)) => Ok(Self::Number(number)),
            None => Err(Reason::InvalidArgument.because("an index term needs a text or a number")),
        }
    }
}

impl TryFrom<v1::IndexEntry> for IndexEntry {
    type Error = Error;

    fn try_from(entry: v1::IndexEntry) -> Result<Self> {
        Ok(Self { name: entry.name, term: entry.term.unwrap_or_default().try_into()? })
    }
}

impl v1::Sibling {
    pub fn of(sibling: &Sibling, rules: &Rules) -> Result<Self> {
        let content = sibling.content()?;
        let public = |IndexEntry { name, term }| v1::IndexEntry { name, term: Some(term.into()) };
        Ok(Self {
            value: content.value,
            content_type: content.content_type,
            metadata: content.metadata,
            indexes: content.indexes.into_iter().map(public).collect(),
            last_modified: timestamp(sibling.stamps.renewed_at()),
            expires_at: rules.expires_at(sibling).and_then(timestamp),
            holds: rules.hold_names([sibling]),
            ttl: sibling.ttl.map(crate::time::from_duration),
        })
    }
}

impl From<&Replica> for internal::Replica {
    fn from(replica: &Replica) -> Self {
        Self { object: encode_object(&replica.object), read_at: replica.read_at.0 }
    }
}

impl TryFrom<&internal::Replica> for Replica {
    type Error = Error;

    fn try_from(replica: &internal::Replica) -> Result<Self> {
        Ok(Self { object: decode_object(&replica.object)?, read_at: Stamp(replica.read_at) })
    }
}

impl internal::Entry {
    pub fn head(address: &Address, object: &Object) -> Self {
        Self::new(address, encode(object).into())
    }

    pub fn new(address: &Address, object: bytes::Bytes) -> Self {
        Self { address: address.joined().to_owned(), object }
    }

    pub fn to_head(&self) -> Result<(Address, Object)> {
        Ok((Address::from_joined(&self.address)?, decode_head(&self.object)?))
    }
}

impl internal::Write {
    pub fn new(address: &Address, action: internal::write::Action) -> Self {
        Self { address: address.joined().to_owned(), action: Some(action), ..Self::default() }
    }

    /// Merges an object that is encoded already.
    pub fn merge_entry(entry: internal::Entry, read_at: i64) -> Self {
        let action =
            internal::write::Action::Merge(internal::Replica { object: entry.object, read_at });
        Self { address: entry.address, action: Some(action), ..Self::default() }
    }

    pub fn merge(address: &Address, replica: &Replica) -> Self {
        Self::new(address, internal::write::Action::Merge(replica.into()))
    }
}

impl internal::Outcome {
    pub fn into_result(mut self) -> Result<Self> {
        self.error.take().map_or(Ok(self), |error| Err(error.into()))
    }

    pub fn is_changed(&self) -> bool {
        self.kind() == internal::outcome::Kind::Changed
    }

    pub fn is_contradicted(&self) -> bool {
        self.kind() == internal::outcome::Kind::Contradicted
    }

    pub fn to_replica(&self) -> Result<Option<Replica>> {
        self.replica.as_ref().map(Replica::try_from).transpose()
    }
}

impl From<Error> for internal::Outcome {
    fn from(error: Error) -> Self {
        Self { error: Some(error.into()), ..Self::default() }
    }
}

impl From<&Put> for internal::Put {
    fn from(put: &Put) -> Self {
        let head = |object: &Object| (*object != Object::default()).then(|| encode(object).into());
        let condition = match put.condition {
            Condition::None => internal::put::Condition::Unspecified,
            Condition::IfNoneMatch => internal::put::Condition::IfNoneMatch,
            Condition::IfNotModified => internal::put::Condition::IfNotModified,
        };
        Self {
            body: put.body.clone(),
            value_bytes: put.value_bytes,
            context: head(&put.context),
            ttl_micros: put.ttl.map(|ttl| micros(ttl).unsigned_abs()),
            last_modified: put.last_modified.map(|stamp| stamp.0),
            expires_at: put.expires_at.map(|stamp| stamp.0),
            kept_date: put.kept_date.map(|stamp| stamp.0),
            condition: condition.into(),
            seen: head(&put.seen),
            restored: put.restored.to_wire(),
        }
    }
}

impl TryFrom<&internal::Put> for Put {
    type Error = Error;

    fn try_from(put: &internal::Put) -> Result<Self> {
        let head = |bytes: Option<&[u8]>| bytes.map_or(Ok(Object::default()), decode_head);
        Ok(Self {
            body: put.body.clone(),
            value_bytes: put.value_bytes,
            context: head(put.context.as_deref())?,
            ttl: put.ttl_micros.map(Duration::from_micros),
            last_modified: put.last_modified.map(Stamp),
            expires_at: put.expires_at.map(Stamp),
            kept_date: put.kept_date.map(Stamp),
            condition: match put.condition() {
                internal::put::Condition::Unspecified => Condition::None,
                internal::put::Condition::IfNoneMatch => Condition::IfNoneMatch,
                internal::put::Condition::IfNotModified => Condition::IfNotModified,
            },
            seen: head(put.seen.as_deref())?,
            restored: Wire::from_wire(put.restored)?,
        })
    }
}
