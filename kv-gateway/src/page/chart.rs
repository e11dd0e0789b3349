//! A bucket's live objects by age, with its TTL as a line.

use std::time::Duration;

use kv_core::base::stamp::span_text;
use kv_core::scans::stats::AGE_BINS;
use maud::{Markup, html};

use super::census::Counted;

const WIDTH: f64 = 520.0;
const LEFT: f64 = 10.0;
const BASE: f64 = 110.0;
const TALLEST: f64 = 76.0;
const YEAR: u64 = 365 * 86_400;

/// Three digits at most, so that it fits over a bar.
fn short(count: u64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let Some((size, unit)) = units.into_iter().find(|(size, _)| count as f64 >= *size) else {
        return count.to_string();
    };
    let scaled = count as f64 / size;
    format!("{scaled:.*}{unit}", usize::from(scaled < 10.0))
}

fn age(seconds: u64) -> String {
    if seconds >= YEAR {
        format!("{}y", seconds / YEAR)
    } else {
        span_text(Duration::from_secs(seconds))
    }
}

/// Counted in bins from the left. The last bin has no end, so an age in it stands in its middle.
fn place(age: Duration) -> f64 {
    let bin = AGE_BINS.partition_point(|&start| start <= age.as_secs()) - 1;
    let within = |&end: &u64| (age.as_secs() - AGE_BINS[bin]) as f64 / (end - AGE_BINS[bin]) as f64;
    bin as f64 + AGE_BINS.get(bin + 1).map_or(0.5, within)
}

pub fn ages(counted: &Counted, ttl: Option<Duration>) -> Markup {
    let counts = counted.stats.ages.map(|count| count * counted.scale);
    let tallest = counts.into_iter().max().unwrap_or(0).max(1) as f64;
    let each = (WIDTH - 2.0 * LEFT) / AGE_BINS.len() as f64;
    let x = |bins: f64| (LEFT + bins * each).round();
    html! {
        svg viewBox={ "0 0 " (WIDTH) " 130" } role="img" aria-label="Live objects by age" {
            @for (bin, (count, start)) in (0u8..).map(f64::from).zip(counts.into_iter().zip(AGE_BINS)) {
                @let height = (TALLEST * count as f64 / tallest).ceil();
                @if count > 0 {
                    rect.bar x=(x(bin) + 1.0) y=(BASE - height) width=(each.floor() - 2.0) height=(height) {
                        title { (count) " from " (age(start)) " old" }
                    }
                    text x=(x(bin + 0.5)) y=(BASE - height - 4.0) { (short(count)) }
                }
                text.tick x=(x(bin)) y=(BASE + 14.0) { (age(start)) }
            }
            line.axis x1=(LEFT) x2=(WIDTH - LEFT) y1=(BASE) y2=(BASE) {}
            @if let Some(ttl) = ttl {
                @let at = x(place(ttl));
                line.ttl x1=(at) x2=(at) y1="15" y2=(BASE) {}
                text.ttl x=(at.clamp(60.0, WIDTH - 60.0)) y="11" { "TTL " (span_text(ttl)) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ttl_line_stands_at_its_age() {
        let places = [5, 10, 35, 100 * YEAR].map(|seconds| place(Duration::from_secs(seconds)));
        assert_eq!(places, [0.5, 1.0, 1.5, 13.5]);
    }
}
