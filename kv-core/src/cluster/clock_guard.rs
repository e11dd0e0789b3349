//! Whether a member may trust its own clock, and how far the cluster's time may advance.

use std::time::Duration;

use crate::Stamp;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    /// Not yet compared, or contradicted with no majority on either side.
    #[default]
    Unverified,
    Trusted,
    /// Outvoted.
    Skewed,
}

/// Another member's clock against ours.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// Theirs minus ours, in microseconds.
    pub offset: i64,
    /// Half the round trip: the offset may be wrong by this much.
    pub uncertainty: Duration,
    pub verdict: Verdict,
}

/// Our clock has one vote, and so has each reading that is sure one way or the other. A member
/// that knows itself to be skewed cannot vote against us. `unchanged` is the verdict that stands
/// in a tie: the previous one, unless our clock has jumped since.
pub fn judge(
    readings: &[Reading],
    others: usize,
    unchanged: Verdict,
    max_offset: Duration,
) -> Verdict {
    let (mut agree, mut disagree, mut abstain) = (1, 0, 0);
    for reading in readings {
        let distance = Duration::from_micros(reading.offset.unsigned_abs());
        if distance > max_offset + reading.uncertainty {
            *if reading.verdict == Verdict::Skewed { &mut abstain } else { &mut disagree } += 1;
        } else if reading.uncertainty <= max_offset {
            agree += 1;
        }
    }
    let is_supported = agree > 1 || others == 0 || (abstain > 0 && unchanged != Verdict::Skewed);
    match agree.cmp(&disagree) {
        std::cmp::Ordering::Less => Verdict::Skewed,
        std::cmp::Ordering::Greater if is_supported => Verdict::Trusted,
        _ => unchanged,
    }
}

/// The latest time that a majority of `voters` have passed, given the trusted clocks heard.
pub fn agreed_time(mut clocks: Vec<Stamp>, voters: usize) -> Option<Stamp> {
    clocks.sort_unstable_by(|a, b| b.cmp(a));
    clocks.get(voters / 2).copied()
}
