//! The one writer of a store, which also owns the state that changes with it.
//!
//! 1. Commands wait in two bounded queues, clients' and background.
//! 2. A step applies the clients' commands that are waiting or, if there are none or they have had
//!    a few steps in a row, one background command. It returns one batch, and the replies, each
//!    with whether it needs an fsync.
//! 3. The batch is committed, and the replies that need no fsync are released.
//! 4. Another thread fsyncs, once for all the replies that are waiting, and releases those.
//!
//! Invariant: no reply is released before all that its command wrote or saw is committed, nor,
//! if it must be durable, before an fsync that began after that has ended.

use std::collections::VecDeque;
use std::sync::Arc;

use kv_core::base::pace::STEPS_AHEAD;
use kv_core::{Error, Reason, Result, ensure};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::batch::Batch;
use crate::db::Db;
use crate::disk::Duty;
use crate::litter::Litter;
use crate::pool::{Pool, abandoned};

/// A queue that holds this much refuses more.
const QUEUE_BYTES: usize = 256 << 20;
/// A step takes no further command once it has this much.
const STEP_BYTES: usize = 8 << 20;
/// What a command costs besides what it carries.
const COMMAND_BYTES: usize = 1024;

pub trait State: Send + 'static {
    /// Called after each commit, before any of its replies is released.
    fn committed(&mut self) {}
}

pub trait Command<S>: Send + 'static {
    type Reply: Send + 'static;

    /// What it holds in memory while it waits.
    fn bytes(&self) -> usize {
        0
    }

    fn must_sync(&self) -> bool {
        false
    }

    /// Whatever it adds to the batch is committed, even if it then fails. A background command
    /// finds the batch empty, so only such a one may take the store itself to be up to date.
    fn apply(self, state: &mut S, batch: &mut Batch) -> Result<Self::Reply>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Clients,
    Background,
}

/// Sends a command's reply, or the failure of its commit or fsync.
type Release = Box<dyn FnOnce(Result<()>) + Send>;

/// What a step leaves to be done.
#[derive(Default)]
struct Ready {
    batch: Batch,
    once_committed: Vec<Release>,
    once_synced: Vec<Release>,
}

/// Given no state, it only refuses its caller.
type Waiting<S> = Box<dyn FnOnce(Result<&mut S>, &mut Ready) + Send>;

struct Line<S> {
    commands: VecDeque<(usize, Waiting<S>)>,
    bytes: usize,
}

impl<S> Line<S> {
    const EMPTY: Self = Self { commands: VecDeque::new(), bytes: 0 };

    fn pop(&mut self) -> Option<(usize, Waiting<S>)> {
        self.commands.pop_front().inspect(|(bytes, _)| self.bytes -= bytes)
    }
}

struct Inbox<S> {
    clients: Line<S>,
    background: Line<S>,
    /// The steps that the first background command has waited for.
    passed_over: u32,
    /// Here between steps, and with the thread during one.
    idle: Option<S>,
    /// After a failed commit the state is ahead of the store. After a failed fsync the store may
    /// have lost what a later fsync would vouch for.
    broken: Option<Error>,
    unsynced: Vec<Release>,
}

impl<S> Inbox<S> {
    /// Which queue the next step serves, and at most how many of its commands.
    fn next_turn(&mut self) -> (Queue, usize) {
        let (clients, has_background) =
            (self.clients.commands.len(), !self.background.commands.is_empty());
        if has_background && (clients == 0 || self.passed_over == STEPS_AHEAD) {
            self.passed_over = 0;
            return (Queue::Background, 1);
        }
        self.passed_over += u32::from(has_background);
        (Queue::Clients, clients)
    }

    fn line(&mut self, queue: Queue) -> &mut Line<S> {
        match queue {
            Queue::Clients => &mut self.clients,
            Queue::Background => &mut self.background,
        }
    }
}

pub struct Owner<S> {
    db: Arc<Db>,
    inbox: Mutex<Inbox<S>>,
    /// It hears of a batch before that is committed.
    pub litter: Mutex<Litter>,
    commits: Pool,
    syncs: Pool,
    reads: Pool,
    chores: Pool,
}

impl<S: State> Owner<S> {
    pub fn start(db: &Arc<Db>, state: S) -> Result<Arc<Self>> {
        let pool = |duty| Pool::new(db.disk(), duty);
        let inbox = Inbox {
            clients: Line::EMPTY,
            background: Line::EMPTY,
            passed_over: 0,
            idle: Some(state),
            broken: None,
            unsynced: Vec::new(),
        };
        Ok(Arc::new(Self {
            db: db.clone(),
            inbox: Mutex::new(inbox),
            litter: Mutex::new(Litter::load(db)?),
            commits: pool(Duty::Commit)?,
            syncs: pool(Duty::Sync)?,
            reads: pool(Duty::Read)?,
            chores: pool(Duty::Chore)?,
        }))
    }

    /// Queues the command now, to be applied even if its caller gives up.
    pub fn submit<C: Command<S>>(
        self: &Arc<Self>,
        queue: Queue,
        command: C,
    ) -> impl Future<Output = Result<C::Reply>> + use<C, S> {
        let ((reply, result), bytes) = (oneshot::channel(), command.bytes() + COMMAND_BYTES);
        let waiting = move |state: Result<&mut S>, ready: &mut Ready| {
            let must_sync = command.must_sync();
            let applied = state.and_then(|state| command.apply(state, &mut ready.batch));
            let releases = if must_sync && applied.is_ok() {
                &mut ready.once_synced
            } else {
                &mut ready.once_committed
            };
            // The caller may have given up by then.
            releases.push(Box::new(move |stored| drop(reply.send(stored.and(applied)))));
        };
        let queued = self.enqueue(queue, bytes, Box::new(waiting));
        async move {
            queued?;
            result.await.map_err(abandoned)?
        }
    }

    /// Submits a command to the background queue.
    pub fn ask<C: Command<S>>(
        self: &Arc<Self>,
        command: C,
    ) -> impl Future<Output = Result<C::Reply>> + use<C, S> {
        self.submit(Queue::Background, command)
    }

    fn enqueue(self: &Arc<Self>, queue: Queue, bytes: usize, command: Waiting<S>) -> Result<()> {
        let mut inbox = self.inbox.lock();
        let line = inbox.line(queue);
        ensure!(line.bytes < QUEUE_BYTES, Overloaded, "too much is waiting for a store; slow down");
        line.bytes += bytes;
        line.commands.push_back((bytes, command));
        let idle = inbox.idle.take();
        drop(inbox);
        idle.into_iter().for_each(|state| self.schedule(state));
        Ok(())
    }

    fn schedule(self: &Arc<Self>, mut state: S) {
        let owner = self.clone();
        self.commits.start(move || {
            let ready = owner.step(&mut state);
            owner.carry_out(ready, &mut state);
            let mut inbox = owner.inbox.lock();
            if inbox.clients.commands.is_empty() && inbox.background.commands.is_empty() {
                inbox.idle = Some(state);
            } else {
                drop(inbox);
                owner.schedule(state);
            }
        });
    }

    fn step(&self, state: &mut S) -> Ready {
        let mut inbox = self.inbox.lock();
        let ((queue, waiting), refusal) = (inbox.next_turn(), inbox.broken.as_ref().map(refusal));
        drop(inbox);
        let (mut ready, mut asked) = (Ready::default(), 0);
        for _ in 0..waiting {
            let Some((bytes, command)) = self.inbox.lock().line(queue).pop() else { break };
            command(refusal.clone().map_or(Ok(&mut *state), Err), &mut ready);
            asked += bytes;
            // A command can write far more than it brought.
            if asked.max(ready.batch.bytes()) >= STEP_BYTES {
                break;
            }
        }
        ready
    }

    fn carry_out(self: &Arc<Self>, ready: Ready, state: &mut S) {
        let Ready { mut batch, mut once_committed, mut once_synced } = ready;
        if self.inbox.lock().broken.is_none() {
            self.litter.lock().note(&mut batch);
        }
        let committed = self.db.commit(&batch).map_err(|error| self.break_down(error));
        state.committed();
        if committed.is_err() {
            once_committed.append(&mut once_synced);
        }
        if !once_synced.is_empty() {
            self.await_sync(once_synced);
        }
        once_committed.into_iter().for_each(|release| release(committed.clone()));
    }

    fn await_sync(self: &Arc<Self>, mut releases: Vec<Release>) {
        let mut inbox = self.inbox.lock();
        let has_a_sync_coming = !inbox.unsynced.is_empty();
        inbox.unsynced.append(&mut releases);
        drop(inbox);
        if !has_a_sync_coming {
            let owner = self.clone();
            self.syncs.start(move || owner.sync());
        }
    }

    fn sync(&self) {
        let (releases, broken) = {
            let mut inbox = self.inbox.lock();
            (std::mem::take(&mut inbox.unsynced), inbox.broken.clone())
        };
        let synced =
            broken.map_or_else(|| self.db.sync(), Err).map_err(|error| self.break_down(error));
        releases.into_iter().for_each(|release| release(synced.clone()));
    }

    /// Gives the error for a write that may or may not be stored.
    fn break_down(&self, cause: Error) -> Error {
        Reason::Internal.because(&self.inbox.lock().broken.get_or_insert(cause).message)
    }

    /// Runs a read on one of the store's own threads.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Db) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let db = self.db.clone();
        self.reads.run(move || work(&db)).await
    }

    /// Runs long work, such as a compaction. A store does one chore at a time.
    pub async fn chore<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Db) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let db = self.db.clone();
        self.chores.run(move || work(&db)).await
    }

    /// Gives a probe of how much its commits, fsyncs and reads have finished, each if all of its
    /// threads are in use. A commit that the engine holds back says nothing of the disk. The probe
    /// does not keep the store open.
    pub fn probe(self: &Arc<Self>) -> impl Fn() -> Option<[Option<u64>; 3]> + Send + use<S> {
        let owner = Arc::downgrade(self);
        move || {
            let of = owner.upgrade()?;
            let commits = of.commits.busy_at().filter(|_| !of.db.is_holding_back());
            Some([commits, of.syncs.busy_at(), of.reads.busy_at()])
        }
    }

    /// Reads the state between two commands.
    pub async fn look<T: Send + 'static>(
        self: &Arc<Self>,
        at: impl FnOnce(&S) -> T + Send + 'static,
    ) -> Result<T> {
        self.ask(Look(at)).await
    }

    /// Returns once all that has been committed is durable.
    pub async fn secure(self: &Arc<Self>) -> Result<()> {
        self.ask(Secure).await
    }

    /// Fsyncs what has been committed, and ends the engine's background work.
    pub async fn close(self: &Arc<Self>) -> Result<()> {
        let synced = self.secure().await;
        // Not as a chore, since it is what ends a chore that is running.
        let halted = self.read(|db| {
            db.halt();
            Ok(())
        });
        halted.await.and(synced)
    }
}

/// It says that nothing was done, and whether that will last.
fn refusal(cause: &Error) -> Error {
    let reason = if cause.reason == Reason::Corrupt { Reason::Corrupt } else { Reason::NotReady };
    reason.because(format!("its store is broken: {cause}"))
}

struct Look<F>(F);

impl<S, T: Send + 'static, F: FnOnce(&S) -> T + Send + 'static> Command<S> for Look<F> {
    type Reply = T;

    fn apply(self, state: &mut S, _: &mut Batch) -> Result<T> {
        Ok(self.0(state))
    }
}

struct Secure;

impl<S> Command<S> for Secure {
    type Reply = ();

    fn must_sync(&self) -> bool {
        true
    }

    fn apply(self, _: &mut S, _: &mut Batch) -> Result<()> {
        Ok(())
    }
}
