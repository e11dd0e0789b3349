//! What the service and its workers hold of a store that serves.

use std::sync::Arc;

use kv_core::Result;
use kv_store::Owner;

use crate::state::State;
use crate::store::Store;

#[derive(Clone)]
pub struct Handle {
    pub store: Arc<Store>,
    pub owner: Arc<Owner<State>>,
}

impl Handle {
    pub fn start(state: State) -> Result<Self> {
        let store = state.store.clone();
        Ok(Self { owner: Owner::start(&store.db, state)?, store })
    }

    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        self.owner.read(move |_| work(&store)).await
    }

    /// A read that gives way to clients.
    pub async fn scan<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.store.node.background.spend(self.read(work)).await
    }

    pub async fn chore<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        self.owner.chore(move |_| work(&store)).await
    }
}
