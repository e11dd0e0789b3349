//! The small charts of the last hour.

use bytesize::ByteSize;
use kv_cluster::VitalsMeter;
use kv_core::cluster::report::Vitals;
use maud::{Markup, html};

use super::page::Page;
use super::text::{brief, short};

const WIDTH: f64 = 240.0;
const TOP: f64 = 16.0;
const BASE: f64 = 66.0;
/// A gateway that has just started has less than the hour, and shows what it has.
const STEPS_AT_LEAST: usize = 12;

fn chart(title: &str, values: &[Option<f64>], text: fn(f64) -> String) -> Markup {
    let highest = values.iter().flatten().copied().fold(0.0, f64::max);
    let (mut path, steps) = (String::new(), values.len().max(STEPS_AT_LEAST));
    for (at, value) in values.iter().enumerate() {
        let Some(value) = value else { continue };
        let x = WIDTH * (steps - values.len() + at + 1) as f64 / steps as f64 - 1.0;
        let y = BASE - (BASE - TOP) * value / highest.max(f64::MIN_POSITIVE);
        let follows_one = at.checked_sub(1).is_some_and(|before| values[before].is_some());
        path += &if follows_one { format!("L{x:.1} {y:.1}") } else { format!("M{x:.1} {y:.1}h0") };
    }
    html! {
        figure {
            figcaption {
                span.quiet { (title) }
                strong { (values.last().copied().flatten().map_or("–".to_owned(), text)) }
            }
            svg viewBox={ "0 0 " (WIDTH) " 83" } role="img" aria-label={ (title) ", over the last hour" } {
                @for y in [TOP, BASE] { line x1="0" x2=(WIDTH) y1=(y) y2=(y) {} }
                path d=(path) {}
                text.start x="0" y=(TOP - 4.0) { @if highest > 0.0 { (text(highest)) } }
                text.start x="0" y="79" { (brief(VitalsMeter::PERIOD * steps as u32)) " ago" }
                text.end x=(WIDTH) y="79" { "now" }
            }
        }
    }
}

impl Page<'_> {
    /// Of one member, or of the cluster.
    pub fn charts(&self, member: Option<&str>) -> Markup {
        let (history, period) = (self.shared.history.of(member), VitalsMeter::PERIOD.as_secs_f64());
        let of = |figure: &dyn Fn(Vitals) -> Option<f64>| {
            Vec::from_iter(history.iter().map(|it| it.and_then(figure)))
        };
        let (p99, disk) = match member {
            Some(_) => ("p99", "Free disk"),
            None => ("p99, at the slowest gateway", "Free disk, on the fullest node"),
        };
        let millis = |it: Vitals| (it.requests > 0).then_some(it.p99_micros as f64 / 1e3);
        html! {
            #charts .charts {
                (chart("Requests a second", &of(&|it| Some(it.requests as f64 / period)), short))
                (chart(p99, &of(&millis), |millis| format!("{millis:.1} ms")))
                (chart("Keys erased or reaped a second", &of(&|it| Some(it.removals as f64 / period)), short))
                (chart(disk, &of(&|it| Some(it.free_bytes? as f64)), |bytes| ByteSize(bytes as u64).to_string()))
            }
        }
    }
}
