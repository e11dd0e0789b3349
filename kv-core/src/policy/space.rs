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

/// What a store holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contents {
    pub in_memory: u64,
    /// The first two levels, which are merged whole.
    pub in_newest_files: u64,
    pub in_files: u64,
}

/// What flushes and compactions may need before they give any back: those of the newest files, the
/// other steps that can run beside them here and in the AAE store, and one step to spare.
pub fn working_bytes(contents: Contents, file_bytes: u64) -> u64 {
    let Contents { in_memory, in_newest_files, in_files } = contents;
    let step = step_bytes(file_bytes);
    in_memory + in_newest_files + (in_memory + in_files).min(3 * step) + step
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    #[default]
    Enough,
    /// New values are refused.
    Low,
    /// Deletes take space too, so they are rationed. Reaps and drops go on.
    Exhausted,
}

/// What may be written to an exhausted disk between two of the janitor's rounds. Without it there
/// might never be garbage to win space from.
pub fn ration_bytes(free: u64) -> u64 {
    free / 16
}

impl Space {
    /// With the free space below which it is low.
    pub fn judge(free: u64, reserve: u64, working: u64) -> (Self, u64) {
        let kept = reserve.max(working);
        let space = match free {
            _ if free < working / 2 => Self::Exhausted,
            _ if free < kept => Self::Low,
            _ => Self::Enough,
        };
        (space, kept)
    }
}
