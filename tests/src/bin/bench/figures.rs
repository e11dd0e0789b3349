//! What the runs measured, and how the medians compare with their targets.

use std::fmt;
use std::time::Duration;

use ebb_tests::processor_time;
use kv_cli::load::Measured;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub struct Figures {
    samples: Vec<(String, Vec<f64>)>,
    /// A figure, perhaps over another, and what that should be.
    targets: Vec<(String, Option<String>, Target)>,
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

impl Figures {
    pub fn add(&mut self, name: &str, value: f64) {
        eprintln!("{name}: {value:.2}");
        match self.samples.iter_mut().find(|(known, _)| known == name) {
            Some((_, samples)) => samples.push(value),
            None => self.samples.push((name.to_owned(), vec![value])),
        }
    }

    pub fn add_calls(&mut self, name: &str, calls: Measured) {
        self.add(&format!("{name}/s"), calls.per_second);
        self.add(&format!("{name} p99, ms"), calls.latency.unwrap().p99_ms);
    }

    /// Adds the rate of some work, and what the servers spend on each object until they are idle.
    pub async fn add_work(
        &mut self,
        name: &str,
        servers: Vec<u32>,
        work: impl Future<Output = Measured>,
    ) {
        let used = || servers.iter().copied().map(processor_time).sum::<Duration>();
        let (before, done) = (used(), work.await);
        let mut after = used();
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            if std::mem::replace(&mut after, used()) + Duration::from_millis(50) >= after {
                break;
            }
        }
        self.add(&format!("{name}/s"), done.per_second);
        done.latency.iter().for_each(|it| self.add(&format!("{name} p99, ms"), it.p99_ms));
        self.add(
            &format!("{name}, µs of processor"),
            (after - before).as_secs_f64() * 1e6 / done.objects as f64,
        );
    }

    pub fn add_judged(&mut self, name: &str, value: f64, target: Target) {
        self.add(name, value);
        self.judge(name, None, target);
    }

    pub fn judge(&mut self, name: &str, over: Option<&str>, target: Target) {
        let target = (name.to_owned(), over.map(str::to_owned), target);
        if !self.targets.contains(&target) {
            self.targets.push(target);
        }
    }

    fn median(&self, name: &str) -> f64 {
        median(self.samples.iter().find(|(known, _)| known == name).unwrap().1.clone())
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, samples) in &self.samples {
            writeln!(f, "  {name:<64}{:>12.2}  of {samples:.1?}", self.median(name))?;
        }
        for (name, over, target) in &self.targets {
            let value = self.median(name) / over.as_deref().map_or(1.0, |over| self.median(over));
            let (is_met, bound) = match *target {
                Target::AtLeast(least) => (value >= least, format!("at least {least}")),
                Target::AtMost(most) => (value <= most, format!("at most {most}")),
            };
            let over = over.as_ref().map(|over| format!(" over {over}")).unwrap_or_default();
            writeln!(
                f,
                "  {:<7}{name}{over}: {value:.2} ({bound})",
                if is_met { "met" } else { "MISSED" }
            )?;
        }
        Ok(())
    }
}
