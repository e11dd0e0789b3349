//! What a vnode stores for an index entry.

use serde::Serialize;

use crate::records::encoding::{split_head, take};
use crate::records::vector::Dot;
use crate::{Object, Result, Rules, Sibling, Stamp};

/// The value of a stored index entry. It holds the whole head and is rewritten with the object,
/// so the entry is visible exactly when a read would show one of its carriers.
#[derive(Clone, Debug, Serialize)]
pub struct Posting {
    pub head: Object,
    /// The siblings that have the entry.
    pub carriers: Vec<Dot>,
}

impl Posting {
    pub fn is_visible(&self, rules: &Rules, now: Stamp) -> bool {
        rules.visible(&self.head, now).any(|sibling| self.is_carried_by(sibling))
    }

    pub fn is_carried_by(&self, sibling: &Sibling) -> bool {
        self.carriers.contains(&sibling.dot)
    }
}

pub fn decode_posting(bytes: &[u8]) -> Result<Posting> {
    let (head, rest) = split_head(bytes)?;
    Ok(Posting { head, carriers: take(rest)?.0 })
}
