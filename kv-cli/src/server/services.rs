//! Starts the services that a node's roles name, and closes their stores.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use kv_aae::Aae;
use kv_control::Control;
use kv_core::view::Role;
use kv_rpc::Node;
use kv_store::Budget;
use kv_vnode::Vnode;
use tonic::service::Routes;

use super::data_dir::DataDir;
use super::settings::Settings;

#[derive(Default)]
pub struct Services {
    control: Option<Arc<Control>>,
    vnode: Option<Arc<Vnode>>,
    aae: Option<Arc<Aae>>,
}

impl Services {
    /// Returns the internal services. Those that started before a failure still need closing.
    pub fn start(
        &mut self,
        node: &Arc<Node>,
        roles: &BTreeSet<Role>,
        dir: &DataDir,
        settings: &Settings,
    ) -> Result<Routes> {
        let Settings { cluster, storage, aae, .. } = settings;
        let (budget, mut routes) = (Budget::new(storage.memory.0.try_into()?), Routes::default());
        node.edit_report(|report| {
            report.restored_from = dir.restored().map(|manifest| manifest.id.clone())
        });
        // The vnode comes first: a cluster forms from its members' reports, which name their stores.
        if roles.contains(&Role::Vnode) {
            let settings = kv_vnode::Settings {
                aae_enabled: aae.enabled,
                log_bytes_max: storage.log_max.0,
                reserve_bytes: storage.reserve.0,
                if_restored: storage.if_restored,
            };
            routes = self
                .vnode
                .insert(Vnode::start(node, &dir.store("vnode"), &budget, settings)?)
                .add_services(routes);
        }
        if roles.contains(&Role::Control) {
            let settings = kv_control::Settings {
                restored: dir.restored().cloned(),
                ring_size: cluster.ring_size,
                max_clock_offset: cluster.max_clock_offset,
                if_restored: storage.if_restored,
            };
            routes = self
                .control
                .insert(Control::start(node, &dir.store("control"), &budget, settings)?)
                .add_services(routes);
        }
        if let Some(vnode) = node.report().member.aae_of {
            let settings = kv_aae::Settings {
                vnode,
                exchange_interval: aae.exchange_interval,
                rebuild_interval: aae.rebuild_interval,
            };
            routes = self
                .aae
                .insert(Aae::start(node, &dir.store("aae"), &budget, settings)?)
                .add_services(routes);
        }
        if roles.contains(&Role::Sweeper) {
            routes = kv_sweeper::start(node, routes);
        }
        if roles.contains(&Role::Repl) {
            routes = kv_repl::start(node, settings.repl.full_sync_interval, routes);
        }
        Ok(node.start(routes))
    }

    pub async fn close(self) -> Result<()> {
        let control = match &self.control {
            Some(control) => control.close().await,
            None => Ok(()),
        };
        let stores = kv_store::on_disk(move || {
            let vnode = self.vnode.map_or(Ok(()), |vnode| vnode.close());
            vnode.and(self.aae.map_or(Ok(()), |aae| aae.close()))
        });
        Ok(stores.await.and(control)?)
    }
}
