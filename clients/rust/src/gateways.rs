//! Which gateway takes the next call, and what time it is there.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kv_core::Stamp;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;

/// For how long a gateway that has failed is passed over.
const REST: Duration = Duration::from_secs(5);
const CLOCK_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Bearer(pub(crate) Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// To one gateway, with the token.
pub type Channel = InterceptedService<kv_rpc::Channel, Bearer>;

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub reading: Stamp,
    pub read_at: Instant,
    pub max_offset: Duration,
}

impl Clock {
    /// It shows at least this.
    pub fn now(&self) -> Stamp {
        self.reading.plus(self.read_at.elapsed())
    }
}

pub(crate) struct Gateway {
    pub address: String,
    pub channel: Channel,
    pub clock: Mutex<Option<Clock>>,
    /// Set from a failure until the next answer.
    rests_until: Mutex<Option<Instant>>,
}

impl Gateway {
    pub fn recent_clock(&self) -> Option<Clock> {
        self.clock.lock().filter(|clock| clock.read_at.elapsed() < CLOCK_LIFE)
    }

    pub fn has_failed(&self) {
        (*self.clock.lock(), *self.rests_until.lock()) = (None, Some(Instant::now() + REST));
    }

    pub fn has_answered(&self) {
        *self.rests_until.lock() = None;
    }
}

pub(crate) struct Gateways {
    pub all: Vec<Gateway>,
    turn: AtomicUsize,
}

impl Gateways {
    /// There is at least one.
    pub fn new(channels: Vec<(String, Channel)>) -> Self {
        let turn = rand::random_range(..channels.len()).into();
        let gateway = |(address, channel)| Gateway {
            address,
            channel,
            clock: Mutex::default(),
            rests_until: Mutex::default(),
        };
        Self { all: channels.into_iter().map(gateway).collect(), turn }
    }

    /// The next in turn of those that are not resting, or else the one that has rested longest.
    pub fn next(&self) -> &Gateway {
        let (now, turn) = (Instant::now(), self.turn.fetch_add(1, Ordering::Relaxed));
        let in_turn = self.all.iter().cycle().skip(turn % self.all.len()).take(self.all.len());
        let next = in_turn.min_by_key(|it| it.rests_until.lock().filter(|until| now < *until));
        let next = next.unwrap_or(&self.all[0]);
        // One call at a time finds out whether it is back.
        next.rests_until.lock().iter_mut().for_each(|until| *until = now + REST);
        next
    }
}
