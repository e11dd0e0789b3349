//! Makes a store from a backup's records, before its node has ever run.

use std::path::Path;
use std::sync::Arc;

use kv_cluster::Node;
use kv_core::{Address, Object, Result};
use kv_store::{Batch, Command, Disk};

use crate::handle::Handle;
use crate::settings::Settings;
use crate::slot::Slot;
use crate::state::State;
use crate::txn::Txn;

pub struct Filling(Handle);

struct Add(Vec<(Address, Object)>);

impl Command<State> for Add {
    type Reply = ();

    fn bytes(&self) -> usize {
        self.0.iter().map(|(_, object)| object.body_bytes()).sum()
    }

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<()> {
        let view = state.store.node.view();
        // The node's clock will start from this, and no stamp in a store is above its clock.
        let stamps = self.0.iter().map(|(_, object)| object.stamps.written_at);
        state.marks.durable = stamps.fold(state.marks.durable, Ord::max);
        batch.set_meta("marks", &state.marks);
        Txn::run(state, batch, &view, |txn| {
            let mut records = self.0.into_iter();
            records.try_for_each(|(address, object)| {
                txn.put(&Slot { address, hint_for: None }, None, object, None)
            })
        })
    }
}

impl Filling {
    /// The node's view has the ring and the catalog that the store will serve by.
    pub fn open(node: &Arc<Node>, disk: &Arc<dyn Disk>, path: &Path) -> Result<Self> {
        Handle::start(State::open(node, disk, path, &Settings::default())?).map(Self)
    }

    /// Each key comes once.
    pub async fn add(&self, records: Vec<(Address, Object)>) -> Result<()> {
        self.0.owner.ask(Add(records)).await
    }

    pub async fn close(self) -> Result<()> {
        self.0.chore(|store| store.db.flush()).await?;
        self.0.close().await
    }
}
