//! Keeps two coordinators from deciding on one key at the same time.
//!
//! 1. The read before a conditional Put, or before a Delete without a context, names the coordinator.
//!    It counts only the primaries that grant this claim, and a primary grants none against another
//!    coordinator's that is still running.
//! 2. The Put is stored, and acknowledged, only within [`TERM`] of the start of that read.
//! 3. A claim runs for twice the clocks' offset beyond that.
//!
//! Invariant: a conditional Put that was not acknowledged is dated before every acknowledged one that
//! did not see it, and before what such a Delete erases unseen. So if it turns up, it replaces neither.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Address, Name, Result, Stamp, ensure};

pub const TERM: Duration = Duration::from_secs(3);
/// Keys share slots, which bounds the memory. Those of one slot have the same coordinator.
const SLOT_BITS: u32 = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub coordinator: Name,
    /// Deletes do not get in each other's way.
    pub is_for_put: bool,
}

impl Claim {
    fn excludes(&self, other: &Self) -> bool {
        self.coordinator != other.coordinator && (self.is_for_put || other.is_for_put)
    }
}

/// What one store has granted. Times count from its start.
#[derive(Debug)]
pub struct Claims {
    /// If so, it has forgotten what it granted last.
    has_restarted: bool,
    granted: BTreeMap<u64, Vec<(Claim, Duration)>>,
}

impl Claims {
    pub fn new(has_restarted: bool) -> Self {
        Self { has_restarted, granted: BTreeMap::new() }
    }

    pub fn grant(
        &mut self,
        address: &Address,
        claim: Claim,
        now: Duration,
        max_clock_offset: Duration,
    ) -> Result<()> {
        let length = TERM + 2 * max_clock_offset;
        ensure!(!self.has_restarted || now > length, Conflict, "a primary has only just started");
        let slot = address.placement_hash() >> (u64::BITS - SLOT_BITS);
        let running = self.granted.entry(slot).or_default();
        running.retain(|(_, ends_at)| now <= *ends_at);
        let is_free = !running.iter().any(|(other, _)| other.excludes(&claim));
        ensure!(is_free, Conflict, "another node has just been the key's coordinator");
        running.retain(|(other, _)| *other != claim);
        running.reserve_exact(1);
        running.push((claim, now + length));
        Ok(())
    }
}

/// For the end of a claim's term, and for a client's `write_before`.
pub fn check_in_time(now: Stamp, write_before: Option<Stamp>) -> Result<()> {
    let is_in_time = write_before.is_none_or(|limit| now < limit);
    ensure!(is_in_time, TooLate, "the write has taken too long to reach its coordinator");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFSET: Duration = Duration::from_millis(500);
    const PUT: bool = true;
    const DELETE: bool = false;

    fn granted(claims: &mut Claims, key: &str, of: (&str, bool), millis: u64) -> bool {
        let (address, now) = (Address::new("t", "b", key).unwrap(), Duration::from_millis(millis));
        claims
            .grant(&address, Claim { coordinator: of.0.into(), is_for_put: of.1 }, now, OFFSET)
            .is_ok()
    }

    #[test]
    fn another_coordinator_waits_out_the_latest_claim() {
        for (first, second) in [(PUT, PUT), (PUT, DELETE), (DELETE, PUT)] {
            let claims = &mut Claims::new(false);
            assert!(granted(claims, "k", ("n1", first), 0));
            assert!(granted(claims, "k", ("n1", first), 1000));
            assert!(granted(claims, "other", ("n2", second), 1000));
            assert!(!granted(claims, "k", ("n2", second), 5000));
            assert!(granted(claims, "k", ("n2", second), 5001));
            assert!(!granted(claims, "k", ("n1", first), 5002));
        }
    }

    #[test]
    fn deletes_share_a_key_and_each_keeps_out_the_puts_of_the_other() {
        let claims = &mut Claims::new(false);
        assert!(granted(claims, "k", ("n1", DELETE), 0) && granted(claims, "k", ("n2", DELETE), 0));
        assert!(!granted(claims, "k", ("n1", PUT), 1) && !granted(claims, "k", ("n2", PUT), 1));
    }

    #[test]
    fn a_store_that_restarts_waits_out_what_it_has_forgotten() {
        let claims = &mut Claims::new(true);
        assert!(!granted(claims, "k", ("n1", PUT), 4000));
        assert!(granted(claims, "k", ("n1", PUT), 4001));
    }
}
