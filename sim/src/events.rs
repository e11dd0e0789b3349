//! Takes in the services' log events, and audits those that say that they rely on an fsync.

use std::fmt::{Debug, Write};
use std::time::Duration;

use ebb_tests::faults::machines::NAMES;
use kv_cluster::Fsync;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::machines::{Park, store_path};
use crate::trace::{TRACE, now};

pub fn listen(park: Park) {
    let wanted =
        Targets::new().with_target("kv_", Level::DEBUG).with_target(Fsync::TARGET, Level::TRACE);
    tracing_subscriber::registry().with(wanted).with(Events(park)).init();
}

struct Events(Park);

impl<S: Subscriber> Layer<S> for Events {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let about = event.metadata();
        if about.target() == Fsync::TARGET {
            return self.audit(event);
        }
        let mut line = format!("{} {}:", about.level(), about.target());
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => write!(line, " {value:?}").unwrap(),
            name => write!(line, " {name}={value:?}").unwrap(),
        });
        let runtime = tokio::runtime::Handle::try_current().ok().map(|handle| handle.id());
        // Tasks that are being dropped with their process belong to no machine any more.
        if let Some(machine) =
            (0..NAMES.len()).find(|&at| runtime.is_some() && self.0.at(at).runtime == runtime)
        {
            TRACE.lock().say(NAMES[machine], format_args!("{line}"));
            if *about.level() <= Level::INFO {
                writeln!(self.0.at(machine).log, "{line}").unwrap();
            }
        }
    }
}

impl Events {
    fn audit(&self, event: &Event) {
        let mut reliance = Reliance::default();
        event.record(&mut reliance);
        let Reliance { fsync, machine, store, ago } = reliance;
        if self.0.at(machine).drive.synced_at(&store_path(&store)) < now().minus(ago) {
            let name = NAMES[machine];
            let what = format!(
                "audit: a step relied on the fsync {fsync}, which the {store} store of {name} has not made"
            );
            TRACE.lock().violations.push(what);
        }
    }
}

#[derive(Default)]
struct Reliance {
    fsync: String,
    machine: usize,
    store: String,
    ago: Duration,
}

impl Visit for Reliance {
    fn record_debug(&mut self, _: &Field, fsync: &dyn Debug) {
        self.fsync = format!("{fsync:?}");
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "member" => self.machine = NAMES.iter().position(|name| *name == value).unwrap(),
            _ => value.clone_into(&mut self.store),
        }
    }

    fn record_u64(&mut self, _: &Field, micros: u64) {
        self.ago = Duration::from_micros(micros);
    }
}
