//! `ebb serve`.
//!
//! Settings, ports and the data directory are checked in that order, so a node that cannot start
//! has changed nothing. To stop, it finishes its clients' calls, then stops its workers, then
//! syncs its stores.

mod data_dir;
mod health;
mod security;
mod services;
mod settings;
mod upgrade;

use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::{RawQuery, State};
use http::StatusCode;
use kv_core::view::{Member, Role};
use kv_gateway::Gateway;
use kv_rpc::{Clock, Connection, Identity, Listener, Node, Protocol, server};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tonic::service::Routes;
use tracing_subscriber::EnvFilter;

pub use self::data_dir::DataDir;
use self::health::Health;
use self::security::{Port, Security};
use self::services::Services;
pub use self::settings::Flags;
use self::settings::{LogFormat, LogSettings, Settings};
use crate::exit::bad_input;

struct Ports {
    public: Option<Listener>,
    cluster: Listener,
    http: Listener,
}

async fn bind(port: Port, settings: &Settings, security: &Security) -> Result<Listener> {
    let (node, tls) = (&settings.node, security.tls.clone());
    let (address, flag, tls, protocol) = match port {
        Port::Public => (&node.listen, "--listen", tls, Protocol::Grpc),
        Port::Http => (&node.http_listen, "--http-listen", tls, Protocol::Web),
        Port::Cluster => {
            (&node.cluster_listen, "--cluster-listen", security.cluster_tls.clone(), Protocol::Grpc)
        }
    };
    let cannot = || format!("cannot listen on {address} (choose another {flag})");
    let resolved: Vec<_> = tokio::net::lookup_host(address).await.with_context(cannot)?.collect();
    resolved.iter().try_for_each(|&address| security.check(port, address))?;
    Ok(Listener::new(TcpListener::bind(&*resolved).await.with_context(cannot)?, tls, protocol))
}

struct WebListener(Listener);

impl axum::serve::Listener for WebListener {
    type Io = Connection;
    type Addr = std::net::SocketAddr;

    async fn accept(&mut self) -> (Connection, Self::Addr) {
        self.0.accept().await
    }

    fn local_addr(&self) -> std::io::Result<Self::Addr> {
        self.0.address()
    }
}

fn start_logging(settings: &LogSettings) -> Result<()> {
    let bad = |error| bad_input(format!("log.level is not a level such as info or debug: {error}"));
    let level = settings.level.split(',').next().unwrap_or_default();
    level.parse::<tracing::level_filters::LevelFilter>().map_err(|error| bad(error.to_string()))?;
    // openraft logs an error for every message to a member that is down, which Ebb reports once.
    let filter = EnvFilter::try_new(format!("openraft=off,h2=warn,{}", settings.level))
        .map_err(|error| bad(error.to_string()))?;
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    // Otherwise a log that cannot be written is reported to that same log, with a panic.
    let logs = logs.log_internal_errors(false);
    match settings.format {
        LogFormat::Json => logs.json().flatten_event(true).init(),
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
    }
    Ok(())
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
        protocol: kv_core::view::PROTOCOL,
        raft_id: None,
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

pub async fn serve(flags: Flags) -> Result<()> {
    let settings = Settings::load(&flags)?;
    start_logging(&settings.log)?;
    let (roles, addresses) = (settings.roles()?, &settings.node);
    let is_gateway = roles.contains(&Role::Gateway);
    let security = Security::load(&settings, is_gateway)?;
    let bind = |port| bind(port, &settings, &security);
    let ports = Ports {
        public: if is_gateway { Some(bind(Port::Public).await?) } else { None },
        cluster: bind(Port::Cluster).await?,
        http: bind(Port::Http).await?,
    };
    let identity = identity(&settings, &ports.cluster)?;
    let mut dir = DataDir::open(&settings.node.data_dir, &settings.node.name)?;
    let clock = Clock::default();
    clock.set_offset(settings.clock_offset_micros()?);
    let (cluster_id, tls) = (dir.cluster_id(), security.cluster_tls.clone());
    let node = Node::new(Identity { cluster_id, tls, ..identity }, clock);
    security.follow_files(&node);
    let gateway = kv_gateway::Settings {
        tokens: security.tokens.clone(),
        calls_max: settings.gateway.max_calls.try_into()?,
        request_bytes_max: settings.gateway.max_request_memory.0.try_into()?,
    };
    watch_signals(&node, flags)?;
    tracing::info!(
        name = &*node.name,
        listen = addresses.listen,
        cluster = addresses.cluster_listen,
        http = addresses.http_listen,
        "starting"
    );

    let mut services = Services::default();
    let start = |dir: &DataDir| services.start(&node, &roles, dir, &settings);
    let served = run(&node, ports, start, gateway, &mut dir).await;
    node.stopping.cancel();
    let closed = services.close().await;
    tracing::info!("stopped");
    // The exit codes of refusals and outages are for clients; a node has simply failed.
    let failed = |error: kv_core::Error| match error.reason {
        kv_core::Reason::InvalidArgument => bad_input(error.message),
        _ => anyhow::anyhow!(error.message),
    };
    node.failure().map(failed).map_or(served, Err).and(closed)
}

async fn run(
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

    let web = health.router().route(
        "/",
        axum::routing::get(status_page)
            .with_state(gateway.as_ref().map(|(_, gateway)| gateway.clone())),
    );
    let public = async {
        match gateway {
            Some((mut port, gateway)) => {
                let door = gateway.serve_with(reflection()?.add_service(health_service));
                server::serve(&mut port, door, &node.draining).await?;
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
            Ok(server::serve_cluster(node.clone(), &mut ports.cluster, internal, &node.stopping)
                .await?)
        };
        let binding = async {
            let formed = node.view_where(|view| view.topology.cluster_id.is_some());
            match node.draining.run_until_cancelled(formed).await {
                Some(view) => dir.bind_to_cluster(view.topology.cluster_id.clone()),
                None => Ok(()),
            }
        };
        tokio::try_join!(serving, binding).map(drop)
    };
    let http = async {
        let serving = axum::serve(WebListener(ports.http), web).into_future();
        Ok(node.stopping.run_until_cancelled(serving).await.transpose()?)
    };
    let lifetime = async {
        node.draining.cancelled().await;
        health.publish(false).await;
        Ok(())
    };
    tokio::try_join!(public, cluster, http, lifetime).map(drop)
}

async fn status_page(
    State(gateway): State<Option<Gateway>>,
    RawQuery(query): RawQuery,
    headers: http::HeaderMap,
) -> Result<http::Response<String>, (StatusCode, String)> {
    let gateway = gateway.ok_or((
        StatusCode::NOT_FOUND,
        "The status page is at the members that have the gateway role.\n".to_owned(),
    ))?;
    let page = gateway.status_page(&headers, &query.unwrap_or_default()).await;
    page.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

fn reflection() -> Result<Routes> {
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::PUBLIC_DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(builder().build_v1()?).add_service(builder().build_v1alpha()?))
}

/// SIGTERM and SIGINT stop the node. SIGHUP reads `testing.clock_offset` again.
fn watch_signals(node: &Arc<Node>, flags: Flags) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut hangup, node) = (signal(SignalKind::hangup())?, node.clone());
    if flags.stop_with_stdin {
        let draining = node.draining.clone();
        std::thread::spawn(move || {
            let ended = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            tracing::info!(?ended, "standard input has closed");
            draining.cancel();
        });
    }
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = hangup.recv() => match Settings::load(&flags).and_then(|settings| settings.clock_offset_micros()) {
                    Ok(offset) => node.clock.set_offset(offset),
                    Err(error) => tracing::error!(%error, "the settings were not reloaded"),
                },
            }
        }
        tracing::info!("stopping");
        node.draining.cancel();
    });
    Ok(())
}
