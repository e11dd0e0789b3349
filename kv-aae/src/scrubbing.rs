//! The AAE store's part in scrubs. It deletes a head as soon as it hears of its end.

use std::sync::Arc;

use kv_core::Result;
use kv_scrub::Keeper;
use kv_store::{Family, Owner};

use crate::heads::{BY_TIME, Condense, Heads};

pub struct Scrubbing(pub Arc<Owner<Heads>>);

impl Keeper for Scrubbing {
    type State = Heads;

    const DIRECTORY: &'static str = "aae";
    const BY_BUCKET: &'static [Family] = &[BY_TIME];

    fn owner(&self) -> &Arc<Owner<Heads>> {
        &self.0
    }

    async fn let_go(&self) -> Result<()> {
        self.0.ask(Condense).await
    }
}
