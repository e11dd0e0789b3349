//! Rewrites a stopped member's control store for a recovery; `kv_core::control` has the steps.

use std::path::Path;
use std::sync::Arc;

use kv_core::cluster::audit::Event;
use kv_core::control::State;
use kv_core::{Name, Result, Stamp, View, ensure};
use kv_store::{Batch, Db, Disk, FamilySpec, LogDamage};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{LogIdOf, VoteOf};
use openraft::{BasicNode, Membership, SnapshotMeta, StoredMembership};

use crate::commands::{AUDIT, LOG, Stored, indexes, put_events};
use crate::machine::replay;
use crate::types::{Types, raft_failed};

pub struct Survivor {
    db: Db,
    state: State,
    events: Vec<Event>,
}

impl Survivor {
    pub fn open(disk: &Arc<dyn Disk>, path: &Path) -> Result<Self> {
        ensure!(disk.has_store(path)?, InvalidArgument, "it has no control store to recover from");
        let db =
            Db::open(disk, path, &[LOG, AUDIT].map(FamilySpec::named), LogDamage::IsCorruption)?;
        let (state, events) = replay(&db)?;
        let has_formed = state.view.topology.cluster_id.is_some();
        ensure!(has_formed, InvalidArgument, "its control store is empty; recover the survivor");
        Ok(Self { db, state, events })
    }

    pub fn view(&self) -> &View {
        &self.state.view
    }

    /// One fsynced batch, so it can be interrupted. Under a new id, no old member's message reaches it.
    pub fn recover(self, name: &Name, raft_id: u64, now: Stamp) -> Result<()> {
        let Self { mut db, mut state, mut events } = self;
        events.push(state.recover(name, raft_id, now)?);
        let term = db.meta::<VoteOf<Types>>("vote")?.map_or(0, |vote| vote.leader_id.term) + 1;
        let leader_id = LeaderId { term, node_id: raft_id };
        let last = LogIdOf::<Types> { leader_id, index: state.view.version };
        let nodes = std::collections::BTreeMap::from([(raft_id, BasicNode::new(name))]);
        let alone = Membership::new(vec![[raft_id].into()], nodes).map_err(raft_failed)?;
        let last_membership = StoredMembership::new(Some(last), alone);

        let mut batch = Batch::default();
        batch.delete_range(LOG, &indexes(..));
        put_events(&mut batch, &events);
        batch.delete_range(AUDIT, &indexes(..=state.trail.span.start.sequence));
        let snapshot: Stored = (SnapshotMeta { last_log_id: Some(last), last_membership }, state);
        batch.set_meta("snapshot", &snapshot);
        ["snapshot id", "purged", "committed"].iter().for_each(|name| batch.set_meta(name, &last));
        batch.set_meta("vote", &VoteOf::<Types> { leader_id, committed: false });
        batch.set_meta("raft id", &raft_id);
        db.prepare(&batch)
    }
}
