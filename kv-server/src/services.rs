//! Starts the services that a node's roles name, and closes their stores.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use futures::future::OptionFuture;
use kv_aae::Aae;
use kv_cluster::Node;
use kv_control::Control;
use kv_core::cluster::backup::Seed;
use kv_core::cluster::member::Role;
use kv_repository::Storage;
use kv_vnode::Vnode;
use tonic::service::Routes;

use crate::data_dir::DataDir;
use crate::settings::Settings;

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
        repositories: Arc<dyn Storage>,
        settings: &Settings,
    ) -> Result<Routes> {
        let Settings { cluster, storage, aae, .. } = settings;
        let (disk, mut routes) = (&dir.disk, Routes::default());
        node.edit_report(|report| report.restored_from = dir.restored().map(Seed::mark));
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
                .insert(Vnode::start(node, disk, &dir.store("vnode"), settings)?)
                .add_services(routes);
            routes = kv_backup::start(node, repositories, routes);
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
                .insert(Control::start(node, disk, &dir.store("control"), settings)?)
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
                .insert(Aae::start(node, disk, &dir.store("aae"), settings)?)
                .add_services(routes);
        } else {
            // Nothing would erase the keys in it.
            disk.remove_store(&dir.store("aae"))?;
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
        let control = OptionFuture::from(self.control.as_deref().map(Control::close)).await;
        let vnode = OptionFuture::from(self.vnode.as_deref().map(Vnode::close)).await;
        let aae = OptionFuture::from(self.aae.as_deref().map(Aae::close)).await;
        Ok([vnode, aae, control].into_iter().flatten().collect::<kv_core::Result<()>>()?)
    }
}
