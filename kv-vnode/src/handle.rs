//! What the service and its workers hold of a store that serves.

use std::sync::Arc;

use kv_core::Result;
use kv_store::{Batch, Command, Owner};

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

    pub async fn close(&self) -> Result<()> {
        let saved = self.owner.ask(SaveAll).await;
        self.owner.close().await.and(saved)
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
