//! The jobs that wait for a scrub. All that are waiting when one begins share it.

use std::collections::BTreeSet;

use kv_core::{Reason, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

#[derive(Default)]
pub(crate) struct Waiting {
    pub prefixes: BTreeSet<Vec<u8>>,
    pub replies: Vec<oneshot::Sender<Result<()>>>,
}

#[derive(Default)]
pub struct Requests {
    pub(crate) waiting: Mutex<Waiting>,
    pub(crate) arrived: Notify,
}

impl Requests {
    /// Returns when no file holds what was dead under these prefixes before the call.
    pub async fn scrub(&self, prefixes: impl IntoIterator<Item = Vec<u8>>) -> Result<()> {
        let (reply, done) = oneshot::channel();
        {
            let waiting = &mut *self.waiting.lock();
            waiting.replies.retain(|reply| !reply.is_closed());
            waiting.replies.push(reply);
            waiting.prefixes.extend(prefixes);
        }
        self.arrived.notify_one();
        done.await.map_err(|_| Reason::NotReady.because("the node is stopping"))?
    }
}
