//! DeleteType.

use kv_core::cluster::peer::Peer;
use kv_core::cluster::peer_calls::Call;
use kv_core::control::CatalogChange;
use kv_core::policy::catalog::{Change, Edit};
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::scans::fold::Select;
use kv_core::{Result, View, ensure};
use kv_replicas::HasReplicas;
use proto::v1;

use crate::Gateway;
use crate::rewind::check_time;
use crate::tokens::check_type;

impl Gateway {
    /// The clusters that a type is sent to. Each must answer, and have the same rules for it.
    pub(crate) async fn peers_in_step(&self, view: &View, name: &str) -> Result<Vec<Peer>> {
        let group = self.node.replicas().survey(view, |peer| peer.sends(name)).await;
        let unheard = |(peer, error): (_, kv_core::Error)| {
            error.and(&format!("the type {name} is shared with {peer}, which must answer"))
        };
        let (group, digest) = (group.map_err(unheard)?, view.catalog.bucket_type(name)?.digest());
        for (peer, theirs) in &group {
            ensure!(
                theirs.digests.get(name).is_none_or(|theirs| *theirs == digest),
                Conflict,
                "a change of the type {name} is on its way to or from {}; try again",
                peer.name
            );
        }
        let having = group.into_iter().filter(|(_, theirs)| theirs.digests.contains_key(name));
        Ok(having.map(|(peer, _)| peer).collect())
    }

    pub(crate) async fn delete_empty_type(&self, name: String) -> Result<v1::DeleteTypeResponse> {
        check_type(Some(&name))?;
        let ((view, now), scope) = (self.node.serving()?, Scope::new(&name, None));
        let (name, filter) = (&scope.bucket_type, Filter::over(scope.clone()));
        let change = Change { bucket_type: name.clone(), bucket: None, edit: Edit::Delete };
        view.catalog.changed(&change, now)?;
        view.check_writable(name)?;
        check_time(&view, now)?;
        for peer in self.peers_in_step(&view, name).await? {
            let call = Call::Count(filter.clone().into());
            let count: u64 = self.node.replicas().ask_peer(&peer, &call, Vec::new()).await?;
            ensure!(count == 0, TypeNotEmpty, "the type {name} holds objects at {}", peer.name);
        }
        for (select, what) in [
            (Select::Live, "objects; drop its buckets, and finalize that"),
            (Select::Kept, "what an undo could bring back; finalize the jobs that GetType lists"),
        ] {
            let (holding, _) = self.first_buckets(filter.clone(), select, 1).await?;
            ensure!(holding.is_empty(), TypeNotEmpty, "the type {name} holds {what}");
        }
        let at = self.node.clock.now()?.plus(view.topology.max_clock_offset);
        self.commit(CatalogChange::new(change, at)).await?;
        Ok(v1::DeleteTypeResponse { reaches: view.topology.reach(name) })
    }
}
