//! One node, from its start to its end.
//!
//! Settings, ports and the data directory are checked in that order, so a node that cannot start
//! has changed nothing. To stop, it finishes its clients' calls, then stops its workers, then
//! syncs its stores.

use std::sync::Arc;

use anyhow::{Context, Result};
use kv_cluster::{Identity, Node, Surroundings, serve_cluster};
use kv_core::Reason;
use kv_core::cluster::member::{Member, Role};
use kv_gateway::Gateway;
use kv_repository::Storage;
use kv_rpc::{Channel, Listener, Network, Protocol};
use kv_store::Disk;
use tonic::service::Routes;

use crate::data_dir::DataDir;
use crate::descriptors::Descriptors;
use crate::health::Health;
use crate::security::{Port, Security};
use crate::services::Services;
use crate::settings::{Settings, bad_input};
use crate::{upgrade, web};

struct Ports {
    public: Option<Listener>,
    cluster: Listener,
    http: Listener,
}

async fn bind(
    port: Port,
    network: &dyn Network,
    settings: &Settings,
    security: &Security,
    descriptors: Descriptors,
) -> Result<Listener> {
    let (node, tls) = (&settings.node, security.tls.clone());
    let (address, flag, tls, protocol) = match port {
        Port::Public => (&node.listen, "--listen", tls, Protocol::Grpc),
        Port::Http => (&node.http_listen, "--http-listen", tls, Protocol::Web),
        Port::Cluster => {
            (&node.cluster_listen, "--cluster-listen", security.cluster_tls.clone(), Protocol::Grpc)
        }
    };
    let cannot = || format!("cannot listen on {address} (choose another {flag})");
    let resolved = network.resolve(address).await.with_context(cannot)?;
    resolved.iter().try_for_each(|&address| security.check(port, address))?;
    let socket = network.listen(&resolved).await.with_context(cannot)?;
    Ok(Listener::new(socket, tls, protocol, descriptors.connections(port)))
}

fn identity(settings: &Settings, cluster_port: &Listener) -> Result<Identity> {
    let (name, roles, mut seeds) =
        (settings.node.name.clone(), settings.roles()?, settings.initial_members()?);
    let listening = cluster_port.address()?;
    let address = match settings.node.advertise.as_ref().or(seeds.get(&name)) {
        Some(address) => address.clone(),
        None if listening.ip().is_unspecified() => {
            return Err(bad_input(format!(
                "other members cannot reach {listening}; give --advertise HOST:PORT"
            )));
        }
        None => listening.to_string(),
    };
    if seeds.is_empty() {
        seeds.insert(name.clone(), address.clone());
    }
    let member = Member {
        address,
        zone: settings.node.zone.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        protocol: kv_core::cluster::member::PROTOCOL,
        raft_id: None,
        audit_retention: Some(settings.audit.retention),
        erase_within: Some(settings.storage.erase_within),
        backups: settings.backup_schedule()?,
        aae_of: roles
            .contains(&Role::Aae)
            .then(|| settings.aae.vnode.clone().unwrap_or_else(|| name.clone())),
        roles,
    };
    Ok(Identity {
        name,
        member,
        cluster_id: None,
        seeds,
        tls: None,
        max_clock_offset: settings.cluster.max_clock_offset,
    })
}

/// A node that has its ports and its data directory, and has yet to open a store.
pub struct Server {
    pub node: Arc<Node>,
    settings: Settings,
    ports: Ports,
    dir: DataDir,
    storage: Arc<dyn Storage>,
    gateway: kv_gateway::Settings,
}

impl Server {
    pub async fn open(
        settings: Settings,
        surroundings: Surroundings,
        disk: Arc<dyn Disk>,
        storage: Arc<dyn Storage>,
        descriptors: Descriptors,
    ) -> Result<Self> {
        let roles = settings.roles()?;
        let [is_gateway, is_storing] = [Role::Gateway, Role::Vnode].map(|it| roles.contains(&it));
        let security = Security::load(&settings, is_gateway)?;
        // A key or credentials that cannot be used would otherwise show only when a backup fails.
        if let Some(schedule) = settings.backup_schedule()?.filter(|_| is_storing) {
            storage.open(&schedule.repository)?;
        }
        let bind = |port| bind(port, &*surroundings.network, &settings, &security, descriptors);
        let ports = Ports {
            public: if is_gateway { Some(bind(Port::Public).await?) } else { None },
            cluster: bind(Port::Cluster).await?,
            http: bind(Port::Http).await?,
        };
        let identity = identity(&settings, &ports.cluster)?;
        let dir = DataDir::open(disk, &settings.node.data_dir, &settings.node.name)?;
        surroundings.clock.set_offset(settings.clock_offset_micros()?);
        let (cluster_id, tls) = (dir.cluster_id(), security.cluster_tls.clone());
        let node = Node::new(Identity { cluster_id, tls, ..identity }, surroundings);
        security.follow_files(&node, &*dir.disk)?;
        let gateway = kv_gateway::Settings {
            tokens: security.tokens,
            calls_max: settings.gateway.max_calls.try_into()?,
            request_bytes_max: settings.gateway.max_request_memory.0.try_into()?,
        };
        Ok(Self { node, settings, ports, dir, storage, gateway })
    }

    /// Returns when the node has been told to drain, or has failed.
    pub async fn run(self) -> Result<()> {
        let Self { node, settings, ports, mut dir, storage, gateway } = self;
        let (roles, addresses) = (settings.roles()?, &settings.node);
        tracing::info!(
            name = &*node.name,
            listen = addresses.listen,
            cluster = addresses.cluster_listen,
            http = addresses.http_listen,
            "starting"
        );
        let mut services = Services::default();
        let start = |dir: &DataDir| services.start(&node, &roles, dir, storage, &settings);
        let served = serve(&node, ports, start, gateway, &mut dir).await;
        node.stopping.cancel();
        let closed = services.close().await;
        tracing::info!("stopped");
        // The exit codes of refusals and outages are for clients; a node has simply failed.
        let failed = |error: kv_core::Error| match error.reason {
            Reason::InvalidArgument => bad_input(error.message),
            _ => anyhow::anyhow!(error.message),
        };
        node.failure().map(failed).map_or(served, Err).and(closed)
    }
}

async fn serve(
    node: &Arc<Node>,
    mut ports: Ports,
    start: impl FnOnce(&DataDir) -> Result<Routes>,
    gateway: kv_gateway::Settings,
    dir: &mut DataDir,
) -> Result<()> {
    let gateway = ports.public.map(|port| (port, Gateway::start(node, gateway)));
    let (reporter, health_service) = tonic_health::server::health_reporter();
    let health = Health::new(node, reporter).await;
    node.spawn_worker(health.clone());
    node.spawn_worker(kv_cluster::VitalsMeter::new(node.clone()));

    let web = web::serve(ports.http, &health, gateway.as_ref().map(|(_, gateway)| gateway.clone()));
    let public = async {
        match gateway {
            Some((mut port, gateway)) => {
                let door = gateway.serve_with(reflection()?.add_service(health_service));
                node.network.serve(&mut port, Channel::to(door), &node.draining).await?;
                gateway.finish().await;
            }
            None => node.draining.cancelled().await,
        }
        node.deregister().await;
        node.stopping.cancel();
        anyhow::Ok(())
    };
    let cluster = async {
        if !dir.is_current() {
            if !upgrade::wait_for_the_others(node, &mut ports.cluster, dir).await? {
                return Ok(());
            }
            dir.make_current()?;
        }
        let internal = start(dir)?;
        let serving = async {
            Ok(serve_cluster(node.clone(), &mut ports.cluster, internal, &node.stopping).await?)
        };
        let binding = async {
            let formed = node.view_where(|view| view.topology.cluster_id.is_some());
            match node.draining.run_until_cancelled(formed).await {
                Some(view) => {
                    // A restore cannot know which members will need the audit trail.
                    if dir.restored().is_some()
                        && !node.report().member.roles.contains(&Role::Control)
                    {
                        dir.disk.remove_store(&dir.store("control"))?;
                    }
                    dir.bind_to_cluster(view.topology.cluster_id.clone())
                }
                None => Ok(()),
            }
        };
        tokio::try_join!(serving, binding).map(drop)
    };
    let http = async { Ok(node.stopping.run_until_cancelled(web).await.transpose()?) };
    let lifetime = async {
        node.draining.cancelled().await;
        health.publish(false).await;
        Ok(())
    };
    tokio::try_join!(public, cluster, http, lifetime).map(drop)
}

fn reflection() -> Result<Routes> {
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::PUBLIC_DESCRIPTOR)
            .register_encoded_file_descriptor_set(proto::ERROR_DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(builder().build_v1()?).add_service(builder().build_v1alpha()?))
}
