//! `ebb serve`: runs a node on this machine's own clock, network and disk.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use kv_cluster::{Clock, Node, Random, Surroundings, system_time};
use kv_server::{Descriptors, LogFormat, LogSettings, Server, Settings, Sources};
use kv_store::LocalDisk;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::exit::bad_input;

#[derive(Clone, clap::Args)]
pub struct Flags {
    /// This member's name [default: n1]
    #[arg(long)]
    name: Option<String>,
    /// Where it keeps its data [default: ebb-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The services to run [default: gateway,vnode,aae,sweeper,control,repl]
    #[arg(long)]
    roles: Option<String>,
    /// The public gRPC port [default: 127.0.0.1:7700]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The port for other members [default: 127.0.0.1:7701]
    #[arg(long, value_name = "HOST:PORT")]
    cluster_listen: Option<String>,
    /// The port for probes and metrics [default: 127.0.0.1:7702]
    #[arg(long, value_name = "HOST:PORT")]
    http_listen: Option<String>,
    /// How other members reach the cluster port [default: as in --initial-members, or as it listens]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Its failure zone; replicas are spread over zones
    #[arg(long)]
    zone: Option<String>,
    /// The members that form the cluster, with their cluster addresses; any other joins through them
    #[arg(long, value_name = "NAME=HOST:PORT,...")]
    initial_members: Option<String>,
    /// For an AAE service in a process of its own: the storage member that it belongs to
    #[arg(long, value_name = "NAME")]
    vnode: Option<String>,
    /// Listen beyond loopback without TLS and tokens
    #[arg(long)]
    insecure: bool,
    /// Stop when standard input closes, so as not to outlive a supervisor
    #[arg(long, hide = true)]
    stop_with_stdin: bool,
}

impl Flags {
    fn settings(&self) -> Result<Settings> {
        let flags = [
            ("node.name", &self.name),
            ("node.data_dir", &self.data_dir),
            ("node.roles", &self.roles),
            ("node.listen", &self.listen),
            ("node.cluster_listen", &self.cluster_listen),
            ("node.http_listen", &self.http_listen),
            ("node.advertise", &self.advertise),
            ("node.zone", &self.zone),
            ("cluster.initial_members", &self.initial_members),
            ("aae.vnode", &self.vnode),
            ("security.insecure", &self.insecure.then(|| true.to_string())),
        ];
        let given =
            flags.into_iter().filter_map(|(name, flag)| Some((name.to_owned(), flag.clone()?)));
        load_settings(given.collect(), self.config.clone())
    }
}

pub fn load_settings(flags: BTreeMap<String, String>, file: Option<PathBuf>) -> Result<Settings> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    Settings::load(Sources {
        flags,
        variables: std::env::vars_os().filter_map(text).collect(),
        file,
    })
}

pub fn surroundings() -> Surroundings {
    let (clock, random) = (Clock::new(system_time), Random::from_system());
    Surroundings { clock, random, network: Arc::new(kv_rpc::Tcp) }
}

pub async fn serve(flags: Flags) -> Result<()> {
    let settings = flags.settings()?;
    start_logging(&settings.log)?;
    let (memory, descriptors) = (settings.storage.memory.0.try_into()?, claim_descriptors()?);
    let disk = LocalDisk::within(memory, descriptors.tables(), settings.testing.power_cuts);
    let storage = Arc::new(settings.storage());
    let server = Server::open(settings, surroundings(), disk, storage, descriptors).await?;
    watch_signals(&server.node, flags)?;
    server.run().await
}

fn claim_descriptors() -> Result<Descriptors> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = hard.min(Descriptors::AMPLE.0);
    setrlimit(Resource::RLIMIT_NOFILE, limit, hard)
        .context("cannot raise the limit on open files")?;
    Ok(Descriptors(limit))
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
                _ = hangup.recv() => match flags.settings().and_then(|settings| settings.clock_offset_micros()) {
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
