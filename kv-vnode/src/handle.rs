//! What the service and its workers hold of a store that serves.

use std::sync::Arc;

use kv_core::Result;
use kv_core::base::pace::slice_writes;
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

    /// Has the owner apply items in their order, giving way to clients. `per_write` of them cost
    /// about as much as the write of a record.
    pub async fn in_slices<T, C: Command<State, Reply = ()>>(
        &self,
        items: Vec<T>,
        per_write: usize,
        command: impl Fn(Vec<T>) -> C,
    ) -> Result<()> {
        let (background, mut rest) = (&self.store.node.background, items.into_iter());
        while rest.len() > 0 {
            let slice = rest.by_ref().take(per_write * slice_writes(background.is_busy()));
            let command = command(slice.collect());
            background.spend(async { self.owner.ask(command).await }).await?;
        }
        Ok(())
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
