//! The stored keys of what a vnode keeps for feeds. They name no user's key, so a timer may outlive
//! a purge.
//!
//! ```text
//! watch  feed type | bucket | id
//! timer  feed line time type | bucket | id
//! ```

use crate::{Reason, Result, Stamp};

const FEED_BYTES: usize = size_of::<u64>();

/// A feed's timers wait in three lines, which move on by different times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Line {
    /// A write took the version at that time.
    Left = 1,
    /// The rules take it then.
    Aging = 2,
    /// It is to be judged again then.
    Doubted = 3,
}

impl Line {
    pub const ALL: [Self; 3] = [Self::Left, Self::Aging, Self::Doubted];
}

/// What follows the feed in the key of a watch.
pub fn name(bucket_prefix: &[u8], id: u128) -> Vec<u8> {
    [bucket_prefix, &id.to_be_bytes()].concat()
}

/// Also for the start of a name.
pub fn watch(feed: u64, name: &[u8]) -> Vec<u8> {
    [&feed.to_be_bytes(), name].concat()
}

pub fn line(feed: u64, line: Line) -> Vec<u8> {
    watch(feed, &[line as u8])
}

pub fn timer(feed: u64, line: Line, time: Stamp, name: &[u8]) -> Vec<u8> {
    [&feed.to_be_bytes()[..], &[line as u8], &(time.0 ^ i64::MIN).to_be_bytes(), name].concat()
}

fn split_number(stored: &[u8]) -> Result<([u8; 8], &[u8])> {
    let garbled = || Reason::Corrupt.because("the key of a watch cannot be decoded");
    stored.split_first_chunk().map(|(number, rest)| (*number, rest)).ok_or_else(garbled)
}

/// Gives the feed of a watch or a timer, and the rest.
pub fn split_feed(stored: &[u8]) -> Result<(u64, &[u8])> {
    split_number(stored).map(|(feed, rest)| (u64::from_be_bytes(feed), rest))
}

/// Gives its time, and the name of its watch.
pub fn parse_timer(stored: &[u8]) -> Result<(Stamp, &[u8])> {
    let (time, name) = split_number(stored.get(FEED_BYTES + 1..).unwrap_or_default())?;
    Ok((Stamp(i64::from_be_bytes(time) ^ i64::MIN), name))
}
