//! `ebb dev`: a cluster on this machine, one process a node.

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::output;

const PORTS_PER_NODE: u16 = 10;
const START_LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes; a cluster keeps the number that it first started with
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=9))]
    nodes: u16,
    /// Where the nodes keep their data and logs
    #[arg(long, default_value = "ebb-dev", value_name = "DIR")]
    data_dir: PathBuf,
    /// The first node's public port; each further node's is 10 higher
    #[arg(long, default_value_t = 7700, value_parser = clap::value_parser!(u16).range(1..=65_000))]
    port: u16,
}

struct Process {
    name: String,
    endpoint: String,
    log: PathBuf,
    /// The command that starts it on its own.
    restart: String,
    child: Child,
}

impl Args {
    fn address(&self, node: u16, offset: u16) -> String {
        format!("127.0.0.1:{}", self.port + (node - 1) * PORTS_PER_NODE + offset)
    }

    fn spawn(&self, node: u16) -> Result<Process> {
        let members: Vec<_> =
            (1..=self.nodes).map(|node| format!("n{node}={}", self.address(node, 1))).collect();
        let (name, endpoint) = (format!("n{node}"), self.address(node, 0));
        let log = self.data_dir.join(format!("{name}.log"));
        let data_dir = std::path::absolute(self.data_dir.join(&name))?;
        let flags = format!(
            "serve --name {name} --listen {endpoint} --cluster-listen {} --http-listen {} \
             --initial-members {} --data-dir",
            self.address(node, 1),
            self.address(node, 2),
            members.join(",")
        );
        let restart =
            format!("ebb {flags} {}", kv_core::base::shell::quoted(&data_dir.to_string_lossy()));
        let child = Command::new(std::env::current_exe()?)
            .args(flags.split(' '))
            .arg(data_dir)
            .arg("--stop-with-stdin")
            .stdin(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(&log)?)
            .spawn()?;
        Ok(Process { name, endpoint, log, restart, child })
    }
}

impl Process {
    async fn is_serving(&self) -> Result<bool> {
        let mut health = HealthClient::new(kv_rpc::endpoint(&self.endpoint)?.connect_lazy());
        let answer = tokio::time::timeout(
            Duration::from_secs(1),
            health.check(HealthCheckRequest::default()),
        )
        .await;
        Ok(matches!(answer, Ok(Ok(answer)) if answer.get_ref().status() == ServingStatus::Serving))
    }

    fn check_running(&mut self) -> Result<()> {
        if let Some(status) = self.child.try_wait()? {
            if status.code().is_none() {
                bail!("{} was ended by {status}", self.name);
            }
            let log = std::fs::read_to_string(&self.log)?;
            bail!(
                "{} has stopped: {}",
                self.name,
                log.lines().last().unwrap_or_default().trim_start_matches("error: ")
            );
        }
        Ok(())
    }
}

async fn until_serving(processes: &mut [Process]) -> Result<()> {
    for at in 0..processes.len() {
        loop {
            // The pause comes first, so that a node whose port another cluster holds has failed.
            tokio::time::sleep(Duration::from_millis(200)).await;
            processes.iter_mut().try_for_each(Process::check_running)?;
            if processes[at].is_serving().await? {
                break;
            }
        }
    }
    Ok(())
}

fn greet(args: &Args, processes: &[Process]) -> Result<()> {
    output::line(format_args!(
        "Ebb is running, with its data in {}. Ctrl-C stops it.\n",
        args.data_dir.display()
    ))?;
    let row = |(node, process): (u16, &Process)| {
        let pid = process.child.id().unwrap_or_default().to_string();
        [
            process.name.clone(),
            process.endpoint.clone(),
            format!("http://{}", args.address(node, 2)),
            pid,
        ]
    };
    output::table(&["NODE", "GRPC", "CONSOLE", "PID"], (1..).zip(processes).map(row))?;
    let (ebb, endpoint) = (std::env::args().next().unwrap_or_default(), args.address(1, 0));
    let export = if args.port == 7700 {
        String::new()
    } else {
        format!("  export EBB_ENDPOINT={endpoint}\n")
    };
    output::line(format_args!(
        "\nTry, in another terminal:\n{export}  \
         {ebb} type create logins --backend-object-ttl 30s --allow-mult false\n  \
         {ebb} put logins/web alice hello\n  \
         {ebb} get logins/web alice      # and again after 30 seconds\n  \
         {ebb} cluster status\n  \
         grpcurl -plaintext {endpoint} describe ebb.v1.Buckets"
    ))
}

async fn supervise(args: &Args, processes: &mut Vec<Process>) -> Result<()> {
    for node in 1..=args.nodes {
        processes.push(args.spawn(node)?);
    }
    let started = tokio::time::timeout(START_LIMIT, until_serving(processes)).await;
    started
        .with_context(|| {
            format!("the nodes did not get ready; see their logs in {}", args.data_dir.display())
        })?
        .context(
            "the cluster did not start (beside another, it needs its own --port and --data-dir)",
        )?;
    greet(args, processes)?;
    // Killing a node is a fair thing to try, so the others go on.
    while !processes.is_empty() {
        tokio::time::sleep(Duration::from_secs(1)).await;
        processes.retain_mut(|process| {
            let Err(error) = process.check_running() else { return true };
            eprintln!("{error}\nTo start it again:\n  {}", process.restart);
            false
        });
    }
    bail!("every node has stopped")
}

pub async fn run(args: Args) -> Result<()> {
    std::fs::create_dir_all(&args.data_dir)
        .with_context(|| format!("cannot create {}", args.data_dir.display()))?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut processes = Vec::new();
    let outcome = tokio::select! {
        biased;
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        outcome = supervise(&args, &mut processes) => outcome,
    };
    // Waiting closes each node's standard input, which stops it.
    futures::future::try_join_all(processes.iter_mut().map(|process| process.child.wait())).await?;
    outcome
}
