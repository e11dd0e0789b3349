//! What a service does for the scrubs of its store.

use std::sync::Arc;

use kv_core::Result;
use kv_store::{Family, Owner};

pub trait Keeper: Send + Sync + 'static {
    type State: kv_store::State;

    const DIRECTORY: &'static str;
    /// The families whose keys start with their bucket, of which a purge needs only its own part.
    const BY_BUCKET: &'static [Family];

    fn owner(&self) -> &Arc<Owner<Self::State>>;

    /// Suspects whatever may have died with no write to say so. It is called once a second.
    fn watch(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Deletes the dead data that the store still holds, and that no compaction would remove.
    fn let_go(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}
