//! Quorums, and the tally that decides when a read or write has one.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Reason, Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quorum {
    One,
    Majority,
    All,
    Count(u32),
}

impl Quorum {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        text.parse().map_err(|error: Error| error.reason.because(format!("{name}: {error}")))
    }

    /// `r` and `w` need a replica; `pr` and `pw` may be zero.
    pub fn check(self, name: &str, n_val: u32) -> Result<()> {
        let Self::Count(count) = self else { return Ok(()) };
        ensure!(count <= n_val, InvalidArgument, "{name} is {count}, above the n_val of {n_val}");
        ensure!(count > 0 || name.starts_with('p'), InvalidArgument, "{name} must be at least 1");
        Ok(())
    }

    pub fn of(self, replicas: usize) -> usize {
        match self {
            Self::One => 1,
            Self::Majority => replicas / 2 + 1,
            Self::All => replicas,
            Self::Count(count) => count as usize,
        }
    }
}

impl FromStr for Quorum {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "one" => Ok(Self::One),
            "quorum" => Ok(Self::Majority),
            "all" => Ok(Self::All),
            number => number.parse().map(Self::Count).map_err(|_| {
                Reason::InvalidArgument
                    .because(format!("{text:.40} is no quorum; use one, quorum, all or a number"))
            }),
        }
    }
}

impl fmt::Display for Quorum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One => f.write_str("one"),
            Self::Majority => f.write_str("quorum"),
            Self::All => f.write_str("all"),
            Self::Count(count) => write!(f, "{count}"),
        }
    }
}

/// A number of replicas, and how many of them are primaries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Votes {
    pub replicas: usize,
    pub primaries: usize,
}

impl Votes {
    pub fn needed(any: Quorum, primary: Quorum, replicas: usize) -> Self {
        Self { replicas: any.of(replicas), primaries: primary.of(replicas) }
    }

    /// No more than there are: a ring that is coming or going may be the smaller.
    pub fn at_most(self, all: usize) -> Self {
        Self { replicas: self.replicas.min(all), primaries: self.primaries.min(all) }
    }

    pub fn add(&mut self, primary: bool) {
        self.replicas += 1;
        self.primaries += usize::from(primary);
    }

    pub fn meets(self, needed: Self) -> bool {
        self.replicas >= needed.replicas && self.primaries >= needed.primaries
    }

    /// Fails, naming the quorum that is short, unless these votes meet what is needed.
    pub fn require(self, needed: Self, quorum: &str) -> Result<()> {
        let (got, want) = (self.primaries, needed.primaries);
        ensure!(got >= want, QuorumNotMet, "p{quorum} needs {want} primaries and has {got}");
        let (got, want) = (self.replicas, needed.replicas);
        ensure!(got >= want, QuorumNotMet, "{quorum} needs {want} replicas and has {got}");
        Ok(())
    }
}

/// Counts the answers to a read.
#[derive(Clone, Debug)]
pub struct ReadTally {
    needed: Votes,
    notfound_ok: bool,
    primaries_awaited: usize,
    answered: Votes,
    counted: Votes,
}

impl ReadTally {
    pub fn new(needed: Votes, notfound_ok: bool, primaries_asked: usize) -> Self {
        let none = Votes::default();
        Self {
            needed,
            notfound_ok,
            primaries_awaited: primaries_asked,
            answered: none,
            counted: none,
        }
    }

    pub fn answer(&mut self, primary: bool, has_record: bool) {
        self.failure(primary);
        self.answered.add(primary);
        if has_record || self.notfound_ok {
            self.counted.add(primary);
        }
    }

    pub fn failure(&mut self, primary: bool) {
        self.primaries_awaited -= usize::from(primary);
    }

    /// A fallback only makes up for a primary that cannot answer. Otherwise two empty fallbacks
    /// would outvote the one primary that holds the key.
    pub fn is_met(&self) -> bool {
        self.counted.meets(self.needed)
            && (self.primaries_awaited == 0 || self.counted.primaries >= self.needed.replicas)
    }

    /// The verdict when no more answers will come. If enough replicas answered and none has a
    /// live value, the key is absent whatever `notfound_ok` says.
    pub fn conclude(&self, found_live: bool) -> Result<()> {
        if found_live { self.counted } else { self.answered }.require(self.needed, "r")
    }
}
