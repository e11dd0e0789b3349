//! Stamps and durations as protobuf's well-known types.

use std::time::Duration;

use kv_core::{Reason, Result, Stamp, ensure};
use prost_types::Timestamp;

const MICROS: i64 = 1_000_000;
/// The years 1 to 9999, which is all that a Timestamp may hold.
const SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;

/// `None` for a stamp that was never set.
pub fn timestamp(stamp: Stamp) -> Option<Timestamp> {
    let Stamp(micros) = stamp.known()?;
    let seconds = micros.div_euclid(MICROS).clamp(*SECONDS.start(), *SECONDS.end());
    Some(Timestamp { seconds, nanos: micros.rem_euclid(MICROS) as i32 * 1000 })
}

pub fn stamp(name: &str, time: Option<Timestamp>) -> Result<Option<Stamp>> {
    let Some(Timestamp { seconds, nanos }) = time else { return Ok(None) };
    ensure!(
        SECONDS.contains(&seconds) && (0..1_000_000_000).contains(&nanos),
        InvalidArgument,
        "{name} is not a time between the years 1 and 9999"
    );
    Ok(Some(Stamp(seconds * MICROS + i64::from(nanos / 1000))))
}

pub fn from_duration(span: Duration) -> prost_types::Duration {
    let seconds = i64::try_from(span.as_secs()).unwrap_or(i64::MAX);
    prost_types::Duration { seconds, nanos: span.subsec_nanos() as i32 }
}

pub fn from_signed_micros(micros: i64) -> prost_types::Duration {
    prost_types::Duration { seconds: micros / MICROS, nanos: (micros % MICROS) as i32 * 1000 }
}

pub fn duration(name: &str, span: Option<prost_types::Duration>) -> Result<Option<Duration>> {
    let negative = |_| Reason::InvalidArgument.because(format!("{name} may not be negative"));
    span.map(|span| Duration::try_from(span).map_err(negative)).transpose()
}
