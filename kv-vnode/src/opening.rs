//! How a store comes to serve.
//!
//! 1. It shows the control plane its id and the last clock that it fsynced.
//! 2. If that is below what it once published, it is an old copy. It sets its data aside and
//!    starts again empty, to be refilled; with nobody to refill it, it waits for the operator.
//!
//! A corrupt store goes the same way as an old copy.
//!
//! Invariant: an old copy serves and sends nothing, as it may hold values whose tombstones have
//! been reaped since.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kv_cluster::Node;
use kv_core::cluster::member::Role;
use kv_core::cluster::report::StoreReport;
use kv_core::control::{Applied, Command, IfRestored, Opening, StoreVerdict};
use kv_core::{Reason, Result, Stamp};
use kv_scrub::Scrubber;
use kv_store::{Disk, on_disk};

use crate::comparison::Comparison;
use crate::courier::Courier;
use crate::expirer::Expirer;
use crate::feeds::Lister;
use crate::handle::Handle;
use crate::handoff::Handoff;
use crate::heartbeat::Heartbeat;
use crate::janitor::Janitor;
use crate::refill::Refill;
use crate::settings::Settings;
use crate::state::State;
use crate::vnode::Vnode;

const RETRY: Duration = Duration::from_secs(1);
const FOR_AN_OLD_COPY: &str = "put the current disk back; or restart it with storage.if_restored=keep, \
    which may bring deleted data back, or =discard, which loses what only it holds";
const FOR_DAMAGE: &str = "put the damaged file back, or restore a backup; or restart it with \
    storage.if_restored=keep, which serves what is left if it can be opened at all, or =discard, \
    which loses what only it holds";

/// A store, or the damage that keeps it from being used.
type Opened = Result<State>;

impl Vnode {
    /// Opens the store, which serves once the control plane has confirmed it.
    pub fn start(
        node: &Arc<Node>,
        disk: &Arc<dyn Disk>,
        path: &Path,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let (disk, path, confirmed) = (disk.clone(), path.to_owned(), OnceLock::new());
        let vnode = Arc::new(Self { node: node.clone(), settings, disk, path, confirmed });
        let (starting, state) = (vnode.clone(), vnode.open()?);
        node.spawn(async move {
            if let Err(error) = starting.confirm(state).await {
                starting.node.fail(error);
            }
        });
        Ok(vnode)
    }

    fn open(&self) -> Result<Opened> {
        if self.settings.if_restored == IfRestored::Keep {
            kv_store::pardon(&*self.disk, &self.path)?;
        }
        let state = match State::open(&self.node, &self.disk, &self.path, &self.settings) {
            Err(error) if error.reason == Reason::Corrupt => {
                tracing::error!(%error, "the store cannot be used");
                Err(error)
            }
            opened => Ok(opened?),
        };
        let (id, epoch) =
            state.as_ref().map(|State { store, .. }| (store.id, store.epoch)).unwrap_or_default();
        let opening = StoreReport { id, epoch, ..StoreReport::default() };
        self.node.edit_report(|report| report.store = Some(opening));
        Ok(state)
    }

    fn opening(&self, state: Option<&State>) -> Opening {
        let (node, if_restored) = (self.node.name.clone(), self.settings.if_restored);
        let Some(State { store, marks, .. }) = state else {
            // It has served, under an id that nobody knows, and there is nothing to keep.
            let if_restored =
                if if_restored == IfRestored::Keep { IfRestored::Wait } else { if_restored };
            return Opening {
                node,
                id: self.node.random.number(),
                epoch: 0,
                durable: Stamp(0),
                if_restored,
            };
        };
        let durable = marks.durable;
        Opening { node, id: store.id, epoch: store.epoch, durable, if_restored }
    }

    async fn confirm(self: &Arc<Self>, mut store: Opened) -> Result<()> {
        let node = &self.node;
        let store = loop {
            node.until_serving().await;
            let what = store
                .as_ref()
                .map_or_else(|damage| format!("corrupt ({damage})"), |_| "an old copy".to_owned());
            match node.propose(Command::OpenStore(self.opening(store.as_ref().ok()))).await {
                Ok(Applied::Store(StoreVerdict::Serve)) if store.is_ok() => {
                    break store?;
                }
                Ok(Applied::Store(StoreVerdict::SetAside)) => {
                    tracing::warn!("the store is {what}; setting it aside, to be refilled");
                    let vnode = self.clone();
                    store = on_disk(&*self.disk, move || vnode.set_aside(store)).await?;
                    continue;
                }
                Ok(_) => node.report_trouble(
                    "store",
                    format!(
                        "its store is {what}, and some of its data has no other current replica"
                    ),
                    if store.is_ok() { FOR_AN_OLD_COPY } else { FOR_DAMAGE },
                ),
                Err(error) => tracing::warn!(%error, "waiting to have the store confirmed"),
            }
            tokio::time::sleep(RETRY).await;
        };
        node.clear_trouble("store");
        // The last process's hybrid clock may have run ahead of the wall clock by this much.
        tokio::time::sleep(node.max_clock_offset().saturating_sub(node.clock.uptime())).await;
        self.serve(store).await
    }

    async fn serve(&self, mut state: State) -> Result<()> {
        let node = &self.node;
        let committed = node.view().times.marks.get(&node.name).copied().unwrap_or_default();
        state.marks.closed = state.marks.closed.max(committed.closed);
        node.clock.observe(state.marks.durable);
        let store = Handle::start(state)?;
        node.watch_store(Role::Vnode, store.owner.probe());
        if let Err(error) = store.recover_notes().await {
            // Or the next start would stumble over the same damage.
            return store.read(|store| store.db.condemn_if_corrupt()).await.and(Err(error));
        }
        // With a mark on disk, no later copy of this store can pass for a blank one.
        let mut heartbeat = Heartbeat::new(store.clone());
        while let Err(error) = heartbeat.beat().await {
            if !error.reason.is_declined() {
                return Err(error);
            }
            tokio::time::sleep(RETRY).await;
        }
        self.confirmed.get_or_init(|| store.clone());

        node.edit_report(|report| report.store.iter_mut().for_each(|store| store.is_open = true));
        node.ping_all();
        node.spawn_worker(heartbeat);
        node.spawn_worker(Handoff(store.clone()));
        node.spawn_worker(Courier::new(store.clone()));
        node.spawn_worker(Comparison(store.clone()));
        node.spawn_worker(Refill::new(store.clone(), self.aside_path()));
        node.spawn_worker(Expirer::new(store.clone()));
        node.spawn_worker(Lister::new(store.clone()));
        node.spawn_worker(Scrubber::new(node, store.clone(), &store.store.scrubs));
        node.spawn_worker(Janitor::new(store));
        Ok(())
    }

    fn aside_path(&self) -> PathBuf {
        self.path.with_extension("aside")
    }

    fn set_aside(&self, state: Opened) -> Result<Opened> {
        drop(state);
        self.disk.remove_store(&self.aside_path())?;
        self.disk.move_store(&self.path, &self.aside_path())?;
        self.open()
    }
}
