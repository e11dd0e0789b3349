//! Coalesces clients' single reads or writes for one store.
//!
//! A lane has one call in flight. Whatever arrives meanwhile goes into the next, so batches grow
//! with the load and an idle lane adds no delay. The items of a lane keep their order.
//!
//! What no quorum is expected to need waits until a few milliseconds after the lane's last call.
//! It then travels in larger batches, and still stands in for a replica that is slow.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::{Fsync, Node};
use kv_core::{Name, Reason, Result};
use parking_lot::Mutex;
use prost::Message;
use proto::internal::{Origin, Outcome, Read, ReadRequest, Write, WriteRequest};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::pipe::Pipe;
use crate::replicas::HasReplicas;

const SPARE_DELAY: Duration = Duration::from_millis(4);
const BATCH_ITEMS: usize = 512;
/// What may wait for one slow node.
const QUEUE_BYTES: usize = 128 << 20;
/// What an item costs besides its encoding.
const ITEM_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Haste {
    /// The quorum can do without it, unless another replica fails or is slow.
    Spare,
    Needed,
}

/// What a lane carries.
pub trait Item: Message + Clone + 'static {
    /// Answers the first few items at least.
    fn send(items: Vec<Self>, end: &mut End) -> impl Future<Output = Result<Vec<Outcome>>> + Send;
}

pub struct End {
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

struct Waiting<T> {
    item: T,
    bytes: usize,
    reply: oneshot::Sender<Result<Outcome>>,
}

struct Queue<T> {
    items: VecDeque<Waiting<T>>,
    /// Those in flight count too.
    bytes: usize,
    /// The most that any has had since the queue was empty.
    haste: Option<Haste>,
    is_closed: bool,
}

struct Shared<T> {
    queue: Mutex<Queue<T>>,
    /// The haste has risen, or the lane has been dropped.
    changed: Notify,
}

pub struct Lane<T>(Arc<Shared<T>>);

/// It goes with its task, which the node's end cuts short.
struct Carrier<T>(Arc<Shared<T>>);

impl<T> Drop for Lane<T> {
    fn drop(&mut self) {
        self.0.queue.lock().is_closed = true;
        self.0.changed.notify_one();
    }
}

impl<T> Drop for Carrier<T> {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock();
        queue.is_closed = true;
        queue.items.clear();
    }
}

impl<T: Item> Lane<T> {
    pub fn spawn(node: &Arc<Node>, name: &Name, sync: bool) -> Self {
        let queue =
            Mutex::new(Queue { items: VecDeque::new(), bytes: 0, haste: None, is_closed: false });
        let shared = Arc::new(Shared { queue, changed: Notify::new() });
        let end = End { node: node.clone(), name: name.clone(), sync, pipe: Pipe::default() };
        node.spawn(Carrier(shared.clone()).carry(end));
        Self(shared)
    }

    /// Queues the item now; the future only waits for its outcome.
    pub fn submit(&self, item: T, haste: Haste) -> impl Future<Output = Result<Outcome>> + use<T> {
        let (bytes, (reply, outcome)) =
            ((item.encoded_len() + ITEM_BYTES).min(QUEUE_BYTES), oneshot::channel());
        let mut queue = self.0.queue.lock();
        let has_room = queue.bytes + bytes <= QUEUE_BYTES;
        if has_room && !queue.is_closed {
            queue.bytes += bytes;
            queue.items.push_back(Waiting { item, bytes, reply });
            if queue.haste < Some(haste) {
                queue.haste = Some(haste);
                self.0.changed.notify_one();
            }
        }
        async move {
            outcome.await.map_err(|_| match has_room {
                true => Reason::NoAnswer.because("the node is shutting down"),
                false => Reason::Overloaded.because("too much is waiting for a replica; slow down"),
            })?
        }
    }
}

impl<T: Item> Carrier<T> {
    async fn carry(self, mut end: End) {
        let (mut batch, mut spares_due) = (Vec::new(), Instant::now());
        while !batch.is_empty() || self.is_due(spares_due).await {
            // The requests that are ready to run get to add their items first.
            tokio::task::yield_now().await;
            self.fill(&mut batch);
            if batch.is_empty() {
                continue;
            }
            spares_due = Instant::now() + SPARE_DELAY;
            let items = batch.iter().map(|waiting| waiting.item.clone()).collect();
            let results: Vec<_> = match T::send(items, &mut end).await {
                Ok(outcomes) => outcomes.into_iter().map(Outcome::into_result).collect(),
                Err(error) => vec![Err(error); batch.len()],
            };
            let answered = results.len().min(batch.len());
            self.0.queue.lock().bytes -= batch[..answered].iter().map(|it| it.bytes).sum::<usize>();
            for (waiting, result) in batch.drain(..answered).zip(results) {
                // The caller may have given up by now.
                waiting.reply.send(result).ok();
            }
        }
    }

    /// Waits until there is something to send. It is false once nothing more can come.
    async fn is_due(&self, spares_due: Instant) -> bool {
        loop {
            let (haste, is_closed) = {
                let queue = self.0.queue.lock();
                (queue.haste, queue.is_closed)
            };
            match haste {
                None if is_closed => return false,
                None => self.0.changed.notified().await,
                Some(Haste::Spare) if Instant::now() < spares_due => {
                    tokio::time::timeout_at(spares_due, self.0.changed.notified()).await.ok();
                }
                Some(_) => return true,
            }
        }
    }

    fn fill(&self, batch: &mut Vec<Waiting<T>>) {
        let mut queue = self.0.queue.lock();
        let count = queue.items.len().min(BATCH_ITEMS - batch.len());
        batch.extend(queue.items.drain(..count));
        // What does not fit has gathered for long enough.
        queue.haste = (!queue.items.is_empty()).then_some(Haste::Needed);
        let given_up = batch.extract_if(.., |waiting| waiting.reply.is_closed());
        queue.bytes -= given_up.map(|waiting| waiting.bytes).sum::<usize>();
    }
}
