//! The bound on the bytes that a gateway holds for its clients: requests, the values read for them,
//! and replies until they are sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use kv_core::{Reason, Result, ensure};
use tonic::body::Body;

use crate::rooms::overloaded;

/// A reply above this is large.
pub const SMALL_BYTES: usize = 64 << 10;

tokio::task_local! {
    pub static CHARGE: Arc<Charge>;
}

pub struct Budget {
    used: AtomicUsize,
    limit: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit })
    }

    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), taken: AtomicUsize::new(0) }
    }

    pub fn is_crowded(&self) -> bool {
        self.used.load(Ordering::Relaxed) > self.limit / 2
    }
}

/// Counts a large value against the call that has read it.
pub fn hold(bytes: usize) -> Result<()> {
    match bytes > SMALL_BYTES {
        true => CHARGE.try_with(|charge| charge.add_reply(bytes)).unwrap_or(Ok(())),
        false => Ok(()),
    }
}

/// Bytes that are taken from the budget until it is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    taken: AtomicUsize,
}

impl Charge {
    fn add_within(&self, bytes: usize, ceiling: usize) -> bool {
        let add = |used: usize| Some(used + bytes).filter(|&used| used <= ceiling);
        let fits = self.budget.used.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        self.taken.fetch_add(if fits { bytes } else { 0 }, Ordering::Relaxed);
        fits
    }

    fn add_request(&self, bytes: usize) -> Result<()> {
        ensure!(
            self.taken.load(Ordering::Relaxed) + bytes <= self.budget.limit,
            LimitExceeded,
            "the request alone is over gateway.max_request_memory; send less, or raise that"
        );
        self.add_within(bytes, self.budget.limit).then_some(()).ok_or_else(overloaded)
    }

    /// Large replies leave a quarter to the other calls. Whatever is stored can be read alone.
    pub fn add_reply(&self, bytes: usize) -> Result<()> {
        let limit = self.budget.limit;
        let ceiling = if bytes > SMALL_BYTES { limit / 4 * 3 } else { limit };
        self.add_within(bytes.min(limit / 2), ceiling).then_some(()).ok_or_else(|| {
            Reason::Overloaded
                .because("too many replies are waiting to be read; retry after a pause")
        })
    }

    /// For what can no longer be refused.
    pub fn overdraw(self, bytes: usize) -> Self {
        self.add_within(bytes.min(self.budget.limit / 2), usize::MAX);
        self
    }

    /// Lasts as long as the bytes do, wherever the transport keeps them.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        struct Charged {
            bytes: Bytes,
            _charge: Charge,
        }
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        Bytes::from_owner(Charged { bytes, _charge: self })
    }

    pub fn meter(self: Arc<Self>, request: Body) -> Body {
        Body::new(StreamBody::new(BodyStream::new(request).map(move |frame| {
            let frame = frame?;
            let bytes = frame.data_ref().map_or(0, Bytes::len);
            self.add_request(bytes).map(|()| frame).map_err(proto::to_status)
        })))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(*self.taken.get_mut(), Ordering::Relaxed);
    }
}
