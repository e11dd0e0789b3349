//! Has a member's stores scrubbed, and notes when they were clean.

use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::member::Role;
use kv_core::{Name, View};
use kv_rpc::unlimited;
use proto::internal::ScrubRequest;
use proto::internal::aae_client::AaeClient;
use proto::internal::control_client::ControlClient;
use proto::internal::vnode_client::VnodeClient;

use crate::run::{LONG_CALL, Run};

impl Run {
    pub async fn scrub_stores(
        &self,
        name: &Name,
        stores: &[Role],
        prefixes: &[Vec<u8>],
        view: &View,
    ) -> Option<Blocker> {
        for store in stores {
            let prefixes = prefixes.iter().cloned().map(Into::into).collect();
            let request = ScrubRequest { prefixes, view_version: view.version };
            let scrub = |link| async move {
                match store {
                    Role::Control => unlimited!(ControlClient::new(link)).scrub(request).await,
                    Role::Aae => unlimited!(AaeClient::new(link)).scrub(request).await,
                    _ => unlimited!(VnodeClient::new(link)).scrub(request).await,
                }
            };
            if let Err(error) = self.node.call(name, LONG_CALL, scrub).await {
                let known = match store {
                    Role::Vnode => self.node.store_blocker(name, view),
                    _ => self.node.member_blocker(name),
                };
                return known.or_else(|| Some(self.failure_blocker(name, &error)));
            }
        }
        self.progress.lock().clean.insert(name.clone(), self.node.clock.unchecked());
        None
    }
}
