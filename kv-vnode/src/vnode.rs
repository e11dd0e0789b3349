//! The service, before and after its store may serve.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use kv_cluster::Node;
use kv_core::{Reason, Result};
use kv_store::Disk;

use crate::handle::Handle;
use crate::settings::Settings;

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
        let Some(handle) = self.confirmed.get() else { return Ok(()) };
        handle.close().await
    }
}
