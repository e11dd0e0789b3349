//! Coalesces clients' single reads and writes into one call per node.
//!
//! A lane has one call in flight. Whatever arrives meanwhile goes into the next, so batches grow
//! with the load and an idle lane adds no delay. The items of a lane keep their order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Fsync, Node};
use kv_core::{Name, Reason, Result};
use parking_lot::{Mutex, RwLock};
use prost::Message;
use proto::internal::{Origin, Outcome, Read, ReadRequest, Write, WriteRequest};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use crate::confirmations::Confirmations;
use crate::pipe::Pipe;
use crate::replicas::HasReplicas;

/// Confirmations gather for this long, so that a write costs no call of its own.
const GATHER: Duration = Duration::from_millis(50);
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
struct ToStore {
    reads: Lane<Read>,
    writes: Lane<Write>,
    synced_writes: Lane<Write>,
}

/// What a lane carries.
trait Item: Message + Clone + 'static {
    /// Answers the first few items at least.
    fn send(items: Vec<Self>, end: &mut End) -> impl Future<Output = Result<Vec<Outcome>>> + Send;
}

struct End {
    node: Arc<Node>,
    name: Name,
    sync: bool,
    pipe: Pipe,
}

impl Item for Read {
    async fn send(reads: Vec<Self>, end: &mut End) -> Result<Vec<Outcome>> {
        let request = ReadRequest { reads, for_client: true, ..ReadRequest::default() };
        end.node.replicas().read_some(&end.name, request, Some(&mut end.pipe)).await
    }
}

impl Item for Write {
    async fn send(writes: Vec<Self>, end: &mut End) -> Result<Vec<Outcome>> {
        let (origin, view_version) = (Origin::Client.into(), end.node.view().rules_version());
        let (sync, asked) = (end.sync && Fsync::Write.is_made(), Instant::now());
        let request =
            WriteRequest { writes, origin, sync, view_version, ..WriteRequest::default() };
        let response =
            end.node.replicas().write_some(&end.name, request, Some(&mut end.pipe)).await?;
        if end.sync {
            Fsync::Write.relied_on(&end.name, asked);
        }
        Ok(response.outcomes)
    }
}

impl<T: Item> Lane<T> {
    fn spawn(node: &Arc<Node>, name: &Name, sync: bool) -> Self {
        let (queue, mut arrivals) = mpsc::unbounded_channel::<(T, Waiter)>();
        let mut end = End { node: node.clone(), name: name.clone(), sync, pipe: Pipe::default() };
        node.spawn(async move {
            let mut batch = Vec::new();
            while !batch.is_empty() || arrivals.recv_many(&mut batch, 1).await > 0 {
                // The requests that are ready to run get to add their items first.
                tokio::task::yield_now().await;
                let room = BATCH_ITEMS - batch.len();
                batch.extend(std::iter::from_fn(|| arrivals.try_recv().ok()).take(room));
                batch.retain(|(_, waiter)| !waiter.reply.is_closed());
                if batch.is_empty() {
                    continue;
                }
                let results: Vec<_> =
                    match T::send(batch.iter().map(|(item, _)| item.clone()).collect(), &mut end)
                        .await
                    {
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

/// A gateway's lanes to all the stores.
pub struct Lanes {
    pub node: Arc<Node>,
    stores: RwLock<BTreeMap<Name, ToStore>>,
    confirmations: Mutex<Confirmations>,
    has_confirmations: Notify,
}

impl Lanes {
    pub fn start(node: &Arc<Node>) -> Arc<Self> {
        let (stores, confirmations, has_confirmations) = Default::default();
        let lanes = Arc::new(Self { node: node.clone(), stores, confirmations, has_confirmations });
        node.spawn(lanes.clone().keep_confirming());
        lanes
    }

    async fn keep_confirming(self: Arc<Self>) {
        loop {
            self.has_confirmations.notified().await;
            tokio::time::sleep(GATHER).await;
            std::mem::take(&mut *self.confirmations.lock()).send(&self.node);
        }
    }

    /// Tells the stores that gave tickets for one write where that write is stored.
    pub fn confirm(&self, tickets: Vec<(Name, u64)>, stored_at: Vec<Name>) {
        if !tickets.is_empty() {
            self.confirmations.lock().add(tickets, stored_at);
            self.has_confirmations.notify_one();
        }
    }

    fn to<T>(&self, name: &Name, submit: impl FnOnce(&ToStore) -> T) -> T {
        if let Some(lanes) = self.stores.read().get(name) {
            return submit(lanes);
        }
        let (node, view, mut stores) = (&self.node, self.node.view(), self.stores.write());
        stores.retain(|known, _| view.topology.members.contains_key(known));
        submit(stores.entry(name.clone()).or_insert_with(|| ToStore {
            reads: Lane::spawn(node, name, false),
            writes: Lane::spawn(node, name, false),
            synced_writes: Lane::spawn(node, name, true),
        }))
    }

    pub fn read(&self, name: &Name, read: Read) -> impl Future<Output = Result<Outcome>> + use<> {
        self.to(name, |lanes| lanes.reads.submit(read))
    }

    pub fn write(
        &self,
        name: &Name,
        write: Write,
        sync: bool,
    ) -> impl Future<Output = Result<Outcome>> + use<> {
        self.to(name, |lanes| if sync { &lanes.synced_writes } else { &lanes.writes }.submit(write))
    }
}
