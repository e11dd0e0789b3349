//! Tictac trees: two levels of XORed hashes, so that a change is one XOR and trees over
//! disjoint keys merge by XOR.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Address, Object, Result, ensure};

pub const SEGMENTS_PER_BRANCH: u32 = 256;
pub const SMALLEST_SIZE: u32 = 1 << 12;
/// The number of segments in the trees that are kept up for each `n_val`.
pub const CACHED_SIZE: u32 = 1 << 20;
pub const CACHED_BRANCHES: u32 = CACHED_SIZE / SEGMENTS_PER_BRANCH;

pub fn check_size(size: u32, largest: u32) -> Result<()> {
    ensure!(
        size.is_power_of_two() && (SMALLEST_SIZE..=largest).contains(&size),
        InvalidArgument,
        "tree_size is a number of segments: a power of two from {SMALLEST_SIZE} to {largest}"
    );
    Ok(())
}

/// The top bits of the address's hash, so a segment lies within one partition.
pub fn segment(address: &Address, size: u32) -> u32 {
    (((address.placement_hash() >> 32) * u64::from(size)) >> 32) as u32
}

/// Hashes the stored siblings and their touches, expired or not. A tombstone hashes to nothing.
pub fn hash(address: &Address, object: &Object, salt: u64) -> u32 {
    object.siblings.iter().fold(0, |sum, sibling| {
        let dot = u128::from(sibling.dot.actor) << 64 | u128::from(sibling.dot.counter);
        let touch = sibling.stamps.touched_at.map_or(0, |at| at.0.cast_unsigned());
        sum ^ xxh3_64_with_seed(&dot.to_be_bytes(), address.placement_hash() ^ salt ^ touch) as u32
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    root: Vec<u32>,
    segments: Vec<u32>,
}

impl Tree {
    pub fn new(size: u32) -> Self {
        let branches = size / SEGMENTS_PER_BRANCH;
        Self { root: vec![0; branches as usize], segments: vec![0; size as usize] }
    }

    /// Adds a hash to a segment, or takes it out again.
    pub fn toggle(&mut self, segment: u32, hash: u32) {
        let segment = segment as usize % self.segments.len();
        self.segments[segment] ^= hash;
        self.root[segment / SEGMENTS_PER_BRANCH as usize] ^= hash;
    }

    /// The segments whose hash is not zero, each with it.
    pub fn filled_segments(&self) -> impl Iterator<Item = (u32, u32)> {
        (0..).zip(self.segments.iter().copied()).filter(|(_, hash)| *hash != 0)
    }

    /// One hash for each branch.
    pub fn root(&self) -> &[u32] {
        &self.root
    }

    /// The hash of each branch or, with `segments`, of each segment of each.
    pub fn hashes(&self, branches: &[u32], segments: bool) -> Result<Vec<u32>> {
        let mut hashes = Vec::new();
        for &branch in branches {
            let unknown =
                || crate::Reason::InvalidArgument.because(format!("there is no branch {branch}"));
            let of_segments = self.branch(branch).ok_or_else(unknown)?;
            hashes.extend(if segments { of_segments } else { &self.root[branch as usize..][..1] });
        }
        Ok(hashes)
    }

    /// One hash for each segment of the branch.
    pub fn branch(&self, branch: u32) -> Option<&[u32]> {
        self.segments.chunks(SEGMENTS_PER_BRANCH as usize).nth(branch as usize)
    }
}

/// The segments of these branches, in the order in which their hashes are sent.
pub fn segments_of(branches: &[u32]) -> impl Iterator<Item = u32> {
    branches.iter().flat_map(|branch| {
        (0..SEGMENTS_PER_BRANCH).map(move |offset| branch * SEGMENTS_PER_BRANCH + offset)
    })
}

/// The ids whose hashes differ.
pub fn differences(ids: impl Iterator<Item = u32>, ours: &[u32], theirs: &[u32]) -> Vec<u32> {
    ids.zip(ours.iter().zip(theirs)).filter(|(_, (a, b))| a != b).map(|(id, _)| id).collect()
}
