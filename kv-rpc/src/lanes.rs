//! Coalesces clients' single reads and writes into one call per node.
//!
//! A lane has one call in flight. Whatever arrives meanwhile goes into the next, so batches grow
//! with the load and an idle lane adds no delay. Writes to one node keep their order.

use std::sync::Arc;

use kv_core::{Name, Reason, Result};
use prost::Message;
use proto::internal::{Origin, Outcome, Read, ReadRequest, Write, WriteRequest};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::Node;

const BATCH_ITEMS: usize = 512;
/// What may wait for one slow node.
const QUEUE_BYTES: usize = 128 << 20;
/// What an item costs besides its encoding.
const ITEM_BYTES: usize = 1024;

struct Waiter {
    reply: oneshot::Sender<Result<Outcome>>,
    _room: OwnedSemaphorePermit,
}

struct Lane<T> {
    queue: mpsc::UnboundedSender<(T, Waiter)>,
    room: Arc<Semaphore>,
}

/// Writes that fsync have their own lane, so that the others do not wait for the disk.
pub(crate) struct Lanes {
    reads: Lane<Read>,
    writes: Lane<Write>,
    synced_writes: Lane<Write>,
}

impl<T: Message + Clone + 'static> Lane<T> {
    /// `send` answers a prefix of the items that it is given.
    fn spawn<F>(node: &Node, send: impl Fn(Vec<T>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Vec<Outcome>>> + Send,
    {
        let (queue, mut arrivals) = mpsc::unbounded_channel::<(T, Waiter)>();
        node.spawn(async move {
            let mut batch = Vec::new();
            while !batch.is_empty() || arrivals.recv_many(&mut batch, BATCH_ITEMS).await > 0 {
                batch.retain(|(_, waiter)| !waiter.reply.is_closed());
                if batch.is_empty() {
                    continue;
                }
                let results: Vec<_> =
                    match send(batch.iter().map(|(item, _)| item.clone()).collect()).await {
                        Ok(outcomes) => outcomes.into_iter().map(Outcome::into_result).collect(),
                        Err(error) => vec![Err(error); batch.len()],
                    };
                let answered = results.len().min(batch.len());
                for ((_, waiter), result) in batch.drain(..answered).zip(results) {
                    // The caller may have given up by now.
                    waiter.reply.send(result).ok();
                }
            }
        });
        Self { queue, room: Arc::new(Semaphore::new(QUEUE_BYTES)) }
    }

    /// Queues the item now; the future only waits for its outcome.
    fn submit(&self, item: T) -> impl Future<Output = Result<Outcome>> + use<T> {
        let stopping = || Reason::NoAnswer.because("the node is shutting down");
        let cost = (item.encoded_len() + ITEM_BYTES).min(QUEUE_BYTES) as u32;
        let (reply, outcome) = oneshot::channel();
        let queued = match self.room.clone().try_acquire_many_owned(cost) {
            Ok(room) => {
                self.queue.send((item, Waiter { reply, _room: room })).map_err(|_| stopping())
            }
            Err(_) => {
                Err(Reason::Overloaded.because("too much is waiting for a replica; slow down"))
            }
        };
        async move {
            queued?;
            outcome.await.map_err(|_| stopping())?
        }
    }
}

impl Lanes {
    fn new(node: &Arc<Node>, name: &Name) -> Self {
        let ends = (node.clone(), name.clone());
        let writes = |sync| {
            let ends = ends.clone();
            Lane::spawn(node, move |writes| {
                let (node, name) = ends.clone();
                let (origin, view_version) = (Origin::Client.into(), node.view().rules_version());
                let request =
                    WriteRequest { writes, origin, sync, view_version, ..WriteRequest::default() };
                async move { Ok(node.write_some(&name, request).await?.outcomes) }
            })
        };
        let (writes, synced_writes) = (writes(false), writes(true));
        let reads = Lane::spawn(node, move |reads| {
            let (node, name) = ends.clone();
            let request = ReadRequest { reads, for_client: true, ..ReadRequest::default() };
            async move { node.read_some(&name, request).await }
        });
        Self { reads, writes, synced_writes }
    }
}

impl Node {
    pub fn read_one(
        self: &Arc<Self>,
        name: &Name,
        read: Read,
    ) -> impl Future<Output = Result<Outcome>> + use<> {
        self.remote(name).lanes.get_or_init(|| Lanes::new(self, name)).reads.submit(read)
    }

    pub fn write_one(
        self: &Arc<Self>,
        name: &Name,
        write: Write,
        sync: bool,
    ) -> impl Future<Output = Result<Outcome>> + use<> {
        let remote = self.remote(name);
        let lanes = remote.lanes.get_or_init(|| Lanes::new(self, name));
        if sync { &lanes.synced_writes } else { &lanes.writes }.submit(write)
    }
}
