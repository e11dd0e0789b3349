//! Objects, and the one merge that every bucket uses.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Stamp;
use crate::vector::{Dot, VersionVector};

/// The two times of a version. Neither is lower than in any version that it supersedes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamps {
    /// When the cluster took the write.
    pub written_at: Stamp,
    /// What the TTL counts from: the same, unless an import supplied an older time.
    pub last_modified: Stamp,
}

impl Stamps {
    pub fn at(now: Stamp) -> Self {
        Self { written_at: now, last_modified: now }
    }

    pub fn raise(&mut self, other: Self) {
        self.written_at = self.written_at.max(other.written_at);
        self.last_modified = self.last_modified.max(other.last_modified);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sibling {
    pub dot: Dot,
    pub stamps: Stamps,
    /// The write's own TTL, which hides it sooner than the bucket's.
    pub ttl: Option<Duration>,
    pub value_bytes: u32,
    /// The encoded [`crate::content::Content`]. A head leaves it out.
    #[serde(skip)]
    pub body: Option<Bytes>,
}

impl Sibling {
    pub fn body_bytes(&self) -> usize {
        self.body.as_ref().map_or(0, Bytes::len)
    }
}

/// A version vector and the siblings that are left of what it covers. With no sibling it is a
/// tombstone; with no bodies it is a head. The default is the identity of [`Object::merge`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub vector: VersionVector,
    /// The highest of each stamp among all that the vector covers, and of any erasure.
    pub stamps: Stamps,
    /// Every sibling written before this is deleted, seen or not.
    pub deleted_before: Stamp,
    /// Sorted by dot.
    pub siblings: Vec<Sibling>,
}

impl Object {
    /// Keeps a sibling if both sides hold it, or if the other side's vector does not cover it.
    /// Commutative, associative and idempotent.
    pub fn merge(&mut self, other: &Self) {
        self.siblings.retain_mut(|ours| match other.sibling(ours.dot) {
            Some(theirs) => {
                ours.body = ours.body.take().or_else(|| theirs.body.clone());
                true
            }
            None => !other.vector.covers(ours.dot),
        });
        let unseen = other.siblings.iter().filter(|theirs| !self.vector.covers(theirs.dot));
        self.siblings.extend(unseen.cloned());
        self.siblings.sort_unstable_by_key(|sibling| sibling.dot);
        self.vector.join(&other.vector);
        self.stamps.raise(other.stamps);
        self.deleted_before = self.deleted_before.max(other.deleted_before);
        self.siblings.retain(|sibling| sibling.stamps.written_at >= self.deleted_before);
    }

    pub fn sibling(&self, dot: Dot) -> Option<&Sibling> {
        let at = self.siblings.binary_search_by_key(&dot, |sibling| sibling.dot).ok()?;
        self.siblings.get(at)
    }

    /// The siblings that this object holds and `other` does not.
    pub fn beyond<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Sibling> {
        self.siblings.iter().filter(|sibling| other.sibling(sibling.dot).is_none())
    }

    pub fn is_tombstone(&self) -> bool {
        self.siblings.is_empty()
    }

    pub fn has_bodies(&self) -> bool {
        self.siblings.iter().all(|sibling| sibling.body.is_some())
    }

    pub fn into_head(mut self) -> Self {
        self.siblings.iter_mut().for_each(|sibling| sibling.body = None);
        self
    }

    /// Everything that this object has seen, and nothing that it holds.
    pub fn history(&self) -> Self {
        Self { vector: self.vector.clone(), siblings: Vec::new(), ..*self }
    }

    /// The tombstone that erases exactly the versions inspected here. It has no dot, so it is
    /// idempotent and loses to any write that it did not see.
    pub fn erased(&self, now: Stamp) -> Self {
        let mut tombstone = self.history();
        tombstone.stamps.written_at = tombstone.stamps.written_at.max(now);
        tombstone
    }

    /// Like [`Object::erased`], but sparing the siblings written after `start`.
    pub fn erased_up_to(&self, start: Stamp, now: Stamp) -> Self {
        let later = self.siblings.iter().filter(|sibling| sibling.stamps.written_at > start);
        Self { siblings: later.cloned().collect(), ..self.erased(now) }
    }

    /// The time that folds filter by: the newest sibling's, or when a tombstone was written.
    pub fn fold_time(&self) -> Stamp {
        let newest = self.siblings.iter().map(|sibling| sibling.stamps.last_modified).max();
        newest.unwrap_or(self.stamps.written_at)
    }

    /// Stamps at least as high as those of any version that this object removes in a merge.
    pub fn reach(&self) -> Stamps {
        let mut reach = self.stamps;
        reach.raise(Stamps::at(self.deleted_before));
        reach
    }

    pub fn body_bytes(&self) -> usize {
        self.siblings.iter().map(Sibling::body_bytes).sum()
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.vector.is_well_formed()
            && self.siblings.is_sorted_by(|a, b| a.dot < b.dot)
            && self.siblings.iter().all(|sibling| self.vector.covers(sibling.dot))
    }
}
