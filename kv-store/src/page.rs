//! The one loop that reads a range a page at a time.

use kv_core::Result;
use kv_core::base::limits::Room;
use kv_core::layout::keys::{self, KeyRange};

use crate::db::Db;
use crate::engine::{Family, Flow};

/// What became of an entry.
pub enum Seen {
    /// It is in the page, and takes this many bytes there.
    Taken(usize),
    Passed,
    /// Neither it nor any other key with this prefix is wanted.
    PassedAll(Vec<u8>),
}

/// The part of a range from `from` on.
pub fn clipped(range: KeyRange, from: &[u8]) -> KeyRange {
    if from > range.start.as_slice() { from.to_vec()..range.end } else { range }
}

impl Db {
    /// Offers entries until the room is used up. Returns where to go on, unless the range has ended.
    pub fn page(
        &self,
        families: &[Family],
        range: &KeyRange,
        from: &[u8],
        room: &mut Room,
        mut offer: impl FnMut(&[u8], &[u8]) -> Result<Seen>,
    ) -> Result<Option<Vec<u8>>> {
        let mut next = Some(from.to_vec());
        while !room.is_full()
            && let Some(from) = next.take()
        {
            self.scan(families, &clipped(range.clone(), &from), |key, value| {
                self.disk().give_way();
                match offer(key, value)? {
                    Seen::Taken(bytes) => room.take(bytes),
                    Seen::Passed => room.pass(),
                    Seen::PassedAll(prefix) => {
                        assert!(key.starts_with(&prefix), "a page must move on");
                        room.pass();
                        next = Some(keys::starting_with(&prefix).end);
                        return Ok(Flow::Stop);
                    }
                }
                next = room.is_full().then(|| keys::after(key));
                Ok(if next.is_some() { Flow::Stop } else { Flow::Continue })
            })?;
        }
        Ok(next)
    }
}
