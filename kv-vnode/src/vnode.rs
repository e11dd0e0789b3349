//! The service, before and after its store may serve.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use kv_cluster::Node;
use kv_core::{Reason, Result};
use kv_store::{Batch, Command, Disk};

use crate::handle::Handle;
use crate::settings::Settings;
use crate::state::State;

pub struct Vnode {
    pub(crate) node: Arc<Node>,
    pub(crate) settings: Settings,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) path: PathBuf,
    pub(crate) confirmed: OnceLock<Handle>,
}

impl Vnode {
    /// The store, if it may serve.
    pub(crate) fn handle(&self) -> Result<&Handle> {
        self.node.clock.now()?;
        let opening =
            || Reason::NotReady.because(format!("the store of {} is opening", self.node.name));
        let handle = self.confirmed.get().ok_or_else(opening)?;
        handle.store.serving_view().map(|_| handle)
    }

    pub async fn close(&self) -> Result<()> {
        let Some(Handle { owner, .. }) = self.confirmed.get() else { return Ok(()) };
        let saved = owner.ask(SaveAll).await;
        owner.close().await.and(saved)
    }
}

struct SaveAll;

impl Command<State> for SaveAll {
    type Reply = ();

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<()> {
        state.ledgers.save(batch);
        state.notes.write_down_while(batch, |_| true);
        state.notes.save(batch, state.log.end());
        Ok(())
    }
}
