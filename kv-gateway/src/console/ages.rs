//! A bucket's live objects by age, with its TTL as a line.

use std::time::Duration;

use kv_core::base::stamp::span_text;
use maud::{Markup, html};

use super::text::{number, short};

const UNITS: [(u64, &str); 4] =
    [(86_400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds")];
/// The TTL is the end of this many bins, so no bar runs past it.
const BINS: u32 = 10;
const WIDTH: f64 = 420.0;
const LEFT: f64 = 30.0;
const BASE: f64 = 130.0;
const TALLEST: f64 = 96.0;

fn unit(width: Duration) -> (u64, &'static str) {
    UNITS.into_iter().find(|(seconds, _)| width.as_secs() >= *seconds).unwrap_or(UNITS[3])
}

/// Of each bin. It goes by the TTL, unless that would crowd all into the first few.
pub fn width(oldest: Duration, ttl: Option<Duration>) -> Duration {
    let round = || {
        let (least, (seconds, _)) = (oldest / BINS, unit(oldest / BINS));
        let steps = (0..6).flat_map(|power| [1, 2, 3, 5].map(|digit| digit * 10u64.pow(power)));
        steps
            .map(|count| Duration::from_secs(count * seconds))
            .find(|width| *width > least)
            .unwrap_or(least)
    };
    ttl.map(|ttl| ttl / BINS).filter(|width| oldest >= *width * 3).unwrap_or_else(round)
}

pub fn chart(counts: &[u64], width: Duration, ttl: Option<Duration>) -> Markup {
    let line = ttl.filter(|ttl| *ttl / BINS == width);
    let (within, beyond) = counts.split_at(BINS as usize);
    let bars = Vec::from_iter(
        within.iter().copied().chain(Some(beyond.iter().sum()).filter(|sum| *sum > 0)),
    );
    let tallest = bars.iter().copied().max().unwrap_or(0).max(1) as f64;
    let (each, (seconds, unit)) = ((WIDTH - LEFT) / f64::from(BINS + 1), unit(width));
    let x = |bins: f64| (LEFT + bins * each).round();
    let age = |bins: u32| {
        let age = (width * bins).as_secs_f64() / seconds as f64;
        format!("{age:.*}", usize::from(age < 100.0)).trim_end_matches(".0").to_owned()
    };
    html! {
        svg.ages viewBox={ "0 0 " (WIDTH) " 166" } role="img" aria-label="Live objects by age" {
            @for (bin, count) in (0..).zip(bars).filter(|(_, count)| *count > 0) {
                @let (height, is_held) = ((TALLEST * count as f64 / tallest).ceil(), bin == BINS && line.is_some());
                g.held[is_held] {
                    rect x=(x(bin.into()) + 1.0) y=(BASE - height) width=(each.floor() - 2.0) height=(height) {
                        title { (number(count)) " from " (age(bin)) " " (unit) " old" @if is_held { ", under holds" } }
                    }
                    text x=(x(f64::from(bin) + 0.5)) y=(BASE - height - 4.0) { (short(count as f64)) }
                    @if is_held { text x=(x(f64::from(bin) + 0.7)) y=(BASE + 26.0) { "held" } }
                }
            }
            @for bin in 0..=BINS { text x=(x(bin.into())) y=(BASE + 14.0) { (age(bin)) } }
            line x1=(LEFT) x2=(WIDTH) y1=(BASE) y2=(BASE) {}
            text x=(x(5.0)) y=(BASE + 31.0) { "Age in " (unit) }
            text transform="translate(12 82) rotate(-90)" { "Live objects" }
            @if let Some(ttl) = line {
                line.ttl x1=(x(BINS.into())) x2=(x(BINS.into())) y1="2" y2=(BASE) {}
                text.ttl.end x=(x(BINS.into()) - 5.0) y="11" { "TTL " (span_text(ttl)) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bins_fit_the_ages_or_the_ttl() {
        let days = |count: u64| Duration::from_secs(count * 86_400);
        assert_eq!(width(days(399), Some(days(400))), days(40));
        assert_eq!(width(days(365), None), days(50));
        assert_eq!(width(days(25), Some(days(2557))), days(3));
        assert_eq!(width(Duration::ZERO, None), Duration::from_secs(1));
    }
}
