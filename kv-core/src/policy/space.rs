//! How a store keeps clear of the end of its disk. Removing data takes space before it gives any,
//! so the engine works in steps that are a small share of the disk, and room is kept for those.

const MIB: u64 = 1 << 20;

/// The size of a table file on a disk of this size.
pub fn file_bytes(disk_bytes: u64) -> u64 {
    (disk_bytes / 256).clamp(2 * MIB, 64 * MIB)
}

/// The most that one compaction takes in, unless it is of the newest files.
pub fn step_bytes(file_bytes: u64) -> u64 {
    4 * file_bytes
}

/// Side by side, three compactions can hold three times what the longest of them takes in, and the
/// newest files come to ten steps when writes outrun them.
pub fn compactions_take_turns(free: u64, file_bytes: u64) -> bool {
    free < 32 * step_bytes(file_bytes)
}

/// What a store holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contents {
    pub in_memory: u64,
    /// The first two levels, which are merged whole.
    pub in_newest_files: u64,
    pub in_files: u64,
    /// Of the level whose files are largest. A large object makes a file larger than the rule.
    pub mean_file: u64,
}

/// What flushes and compactions may need before they give any back: those of the newest files, the
/// other steps that wait their turn here or run in the AAE store, and one step to spare.
pub fn working_bytes(contents: Contents, file_bytes: u64) -> u64 {
    let Contents { in_memory, in_newest_files, in_files, mean_file } = contents;
    let step = step_bytes(file_bytes).max(2 * mean_file);
    in_memory + in_newest_files + (in_memory + in_files).min(3 * step) + step
}

/// A byte that is written takes a byte of the log, and adds up to two to [`working_bytes`].
const COST: u64 = 3;

/// How much more a store may write. The disk is measured only now and then, and not all that was
/// taken is on it by then, so the bounds are on the count of all the bytes that it has taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    /// It is below its reserve, or still lacks room for a value that it has refused.
    pub is_low: bool,
    refused: u64,
    taken: u64,
    committed: u64,
    values_until: u64,
    rewrites_until: u64,
    rationed_until: u64,
}

impl Space {
    pub fn take(&mut self, bytes: usize) {
        self.taken += bytes as u64;
    }

    pub fn commit(&mut self) {
        self.committed = self.taken;
    }

    /// Takes a measure that began when it was `before`. Returns the reserve that is in force.
    pub fn measured(&mut self, before: Self, free: u64, reserve: u64, working: u64) -> u64 {
        let kept = reserve.max(working);
        let until = |kept| before.committed + free.saturating_sub(kept) / COST;
        (self.values_until, self.rewrites_until) = (until(kept), until(working / 2));
        self.is_low = free < kept.saturating_add(COST * self.refused);
        if !self.is_low {
            self.refused = 0;
        }
        kept.saturating_add(COST * self.refused)
    }

    /// After each of the janitor's rounds. Without it, a disk that is too full for deletes would
    /// never have garbage to win space from.
    pub fn renew_ration(&mut self, free: u64) {
        self.rationed_until = self.committed + free / 16;
    }

    pub fn has_room_for_values(&self, bytes: usize) -> bool {
        self.taken + (bytes as u64) < self.values_until
    }

    pub fn admits_values(&mut self, bytes: usize) -> bool {
        let has_room = self.has_room_for_values(bytes);
        self.refused = if has_room { self.refused } else { bytes as u64 + 1 };
        has_room
    }

    /// For a delete, a Touch, or any other change that brings no new value.
    pub fn has_room_for_rewrites(&self, bytes: usize) -> bool {
        self.taken + (bytes as u64) < self.rewrites_until.max(self.rationed_until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_that_are_not_on_the_disk_yet_count_against_it() {
        let mut space = Space::default();
        space.measured(space, 1000, 100, 50);
        assert!(!space.is_low && space.admits_values(299) && !space.admits_values(300));
        assert_eq!((space.measured(space, 1000, 100, 50), space.is_low), (1003, true));
        assert!(space.admits_values(299));
        space.take(300);
        space.measured(space, 1000, 100, 50);
        assert!(!space.has_room_for_values(1) && space.has_room_for_rewrites(1));

        space.commit();
        space.measured(space, 160, 100, 400);
        assert!(space.is_low && !space.has_room_for_rewrites(0));
        space.renew_ration(160);
        assert!(space.has_room_for_rewrites(9) && !space.has_room_for_rewrites(10));
    }
}
