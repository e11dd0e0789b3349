//! The `ebb` command: it composes the services into a server, and is the operator's client.

mod bench;
mod client;
mod commands;
mod dev;
mod exit;
mod export;
mod exported;
#[cfg(test)]
mod fuzz;
mod import;
mod output;
mod parse;
mod serve;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::client::{Client, ClientArgs};
use crate::commands::{
    audit, backup, buckets, cluster, feeds, folds, holds, jobs, objects, peers, receipt,
};

pub use crate::bench::load;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  ebb dev                                              start three nodes on this machine
  ebb type create sessions --backend-object-ttl 30m    a type whose objects expire
  ebb put sessions/web alice hello
  ebb get sessions/web alice
  ebb import flights flights.csv --key-field id --time-field time_hour
  ebb fold erase flights --older-than 365d --wait

Exit codes: 1 failed, 2 bad input, 3 not found, 4 unavailable, 5 refused by a condition or guard,
6 not allowed.";

/// A replicated key-value store that makes data go away on time, and for good.
#[derive(Parser)]
#[command(name = "ebb", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    client: ClientArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node. With no flags it is a whole one-node store
    Serve(serve::Flags),
    /// Run a local cluster, one process a node
    Dev(dev::Args),
    /// Print a key's value
    Get(objects::Get),
    /// Write a value
    Put(objects::Put),
    /// Restart a key's TTL
    Touch(objects::Key),
    /// Delete a key
    Delete(objects::Delete),
    /// Find keys by an index, or list them
    Query(objects::Query),
    /// Load a CSV or JSON Lines file, each row as a JSON object
    Import(import::Args),
    /// Write a bucket as JSON Lines that `ebb import` reads, with siblings, indexes and dates
    Export(export::Args),
    /// Create, change, show and delete bucket types
    #[command(subcommand)]
    Type(buckets::TypeCommand),
    /// Change, show, list and drop buckets
    #[command(subcommand)]
    Bucket(buckets::BucketCommand),
    /// Count, find, erase, reap and repair ranges of keys
    #[command(subcommand)]
    Fold(folds::Command),
    /// Keep objects from being deleted, replaced or expired
    #[command(subcommand)]
    Hold(holds::Command),
    /// Tell other systems of what has been removed
    #[command(subcommand)]
    Feed(feeds::Command),
    /// Follow and steer jobs and sweeps
    #[command(subcommand)]
    Job(jobs::Command),
    /// Check the receipt of a purge, with no cluster
    #[command(subcommand)]
    Receipt(receipt::Command),
    /// List and verify the record of administrative calls
    #[command(subcommand)]
    Audit(audit::Command),
    /// Take, list, verify and prune backups, or make a new cluster from one
    #[command(subcommand)]
    Backup(backup::Command),
    /// Bring a bucket back from a backup, into the running cluster
    Restore(backup::Restore),
    /// Show and change the members, and inspect the replicas of a key
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Replicate to other clusters
    #[command(subcommand)]
    Peer(peers::Command),
    /// Measure a cluster
    Bench(bench::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

async fn run(Cli { client: options, command }: Cli) -> Result<()> {
    let client = || Client::new(&options);
    match command {
        Command::Bench(args) => args.run(&options).await,
        Command::Serve(flags) => serve::serve(flags).await,
        Command::Dev(args) => dev::run(args).await,
        Command::Get(args) => args.run(&client()?).await,
        Command::Put(args) => args.run(&client()?).await,
        Command::Touch(args) => args.touch(&client()?).await,
        Command::Delete(args) => args.run(&client()?).await,
        Command::Query(args) => args.run(&client()?).await,
        Command::Import(args) => args.run(&client()?).await,
        Command::Export(args) => args.run(&client()?).await,
        Command::Backup(command) => command.run(&client()?).await,
        Command::Restore(args) => args.run(&client()?).await,
        Command::Type(command) => command.run(&client()?).await,
        Command::Bucket(command) => command.run(&client()?).await,
        Command::Fold(command) => command.run(&client()?).await,
        Command::Hold(command) => command.run(&client()?).await,
        Command::Feed(command) => command.run(&client()?).await,
        Command::Job(command) => command.run(&client()?).await,
        Command::Receipt(command) => command.run(),
        Command::Audit(command) => command.run(&client()?).await,
        Command::Cluster(command) => command.run(&client()?).await,
        Command::Peer(command) => command.run(&client()?).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ebb", &mut script);
            output::bytes(&script)
        }
    }
}

pub fn main() -> ExitCode {
    let (root, matches) = (Cli::command(), Cli::command().get_matches());
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let chosen = std::iter::successors(matches.subcommand(), |(_, it)| it.subcommand());
    let command = chosen.fold(&root, |it, (name, _)| it.find_subcommand(name).unwrap_or(it));
    let mut runtime = match cli.command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    // The stores have threads of their own. Workers that outnumber the free cores only wake each other.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    runtime.worker_threads((cores - 1).max(1));
    let runtime = runtime.enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(run(cli));
        // A thread that is reading standard input would never end.
        runtime.shutdown_background();
        result
    });
    result.map_or_else(|error| exit::report(&error, command), |()| ExitCode::SUCCESS)
}
