//! `fold`.

use anyhow::Result;
use ebb_client::Paged;
use proto::v1;

use super::filter::FilterFlags;
use super::jobs::JobFlags;
use super::removals::{Erase, Reap};
use crate::client::Client;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Count objects, with histograms of age, size and siblings
    Stats(FilterFlags),
    /// List the live keys that match
    Keys {
        #[command(flatten)]
        filter: FilterFlags,
        /// Only objects with more siblings than this
        #[arg(long, value_name = "COUNT")]
        sibling_count_above: Option<u32>,
        /// Only objects with more bytes than this
        #[arg(long, value_name = "BYTES")]
        object_size_above: Option<u64>,
        /// List tombstones too
        #[arg(long)]
        include_tombstones: bool,
    },
    /// List the tombstones that match
    Tombs(FilterFlags),
    /// List every stored key that matches, with its context
    Clocks(FilterFlags),
    /// Erase the objects that match, after counting them and asking
    #[command(after_help = "Examples:\n  ebb fold erase flights --older-than 365d --count\n  \
                            ebb fold erase crm --all-buckets --index customer=c42 --purge --wait\n  \
                            ebb fold erase --all-types --index-from email=requests.csv --purge")]
    Erase(Erase),
    /// Reap the tombstones that match, after counting them and asking
    Reap(Reap),
    /// Bring the replicas of the keys that match into line
    Repair {
        #[command(flatten)]
        filter: FilterFlags,
        #[command(flatten)]
        job: JobFlags,
    },
    /// Send the objects and tombstones that match to a peer
    Repl {
        #[command(flatten)]
        filter: FilterFlags,
        /// The peer's name
        #[arg(long)]
        peer: String,
        #[command(flatten)]
        job: JobFlags,
    },
    /// Build a tree over the objects that match, and list its segments that are not empty
    Tree {
        #[command(flatten)]
        filter: FilterFlags,
        /// Another salt gives other hashes
        #[arg(long, default_value_t = 0)]
        hash_salt: u64,
    },
    /// List the branches of a cached tree that are not empty
    Root {
        /// Which tree
        n_val: u32,
    },
    /// List the segments of branches of a cached tree that are not empty
    Branches {
        /// Which tree
        n_val: u32,
        /// Branches, from `ebb fold root`
        #[arg(required = true, value_delimiter = ',')]
        branches: Vec<u32>,
    },
    /// List the keys in segments of a cached tree, with their contexts
    Segments {
        /// Which tree
        n_val: u32,
        /// Segments, from `ebb fold branches`
        #[arg(required = true, value_delimiter = ',')]
        segments: Vec<u32>,
    },
    /// List the buckets of a type that hold a live object
    Buckets {
        /// The type
        #[arg(default_value = kv_core::records::address::DEFAULT_TYPE, value_name = "TYPE")]
        bucket_type: String,
    },
}

async fn print_keys<R: Paged<Response: prost::Name>>(
    client: &Client,
    request: R,
    keys: fn(&R::Response) -> &[v1::KeyInfo],
) -> Result<()> {
    let row = |info: &v1::KeyInfo| {
        let siblings =
            if info.tombstone { "tombstone".to_owned() } else { info.sibling_count.to_string() };
        let (modified, context) = (output::time(info.last_modified), output::base64(&info.context));
        [
            format!("{}/{}", info.bucket_type, info.bucket),
            info.key.clone(),
            modified,
            siblings,
            info.size.to_string(),
            context,
        ]
    };
    let mut header = &["BUCKET", "KEY", "MODIFIED", "SIBLINGS", "BYTES", "CONTEXT"][..];
    let mut pages = client.pages(request);
    while let Some(page) = pages.next().await? {
        client.format.print(&page, |page| {
            output::table(std::mem::take(&mut header), keys(page).iter().map(row))
        })?;
    }
    Ok(())
}

fn print_hashes(title: &str, hashes: impl Iterator<Item = (u32, u32)>) -> Result<()> {
    let rows = hashes
        .filter(|(_, hash)| *hash != 0)
        .map(|(id, hash)| [id.to_string(), format!("{hash:08x}")]);
    output::table(&[title, "HASH"], rows)
}

fn print_segments(branches: &[v1::Branch]) -> Result<()> {
    let each = |branch: &v1::Branch| {
        (branch.id * kv_core::layout::tree::SEGMENTS_PER_BRANCH..).zip(branch.segments.clone())
    };
    print_hashes("SEGMENT", branches.iter().flat_map(each))
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Stats(filter) => super::stats::run(client, &filter).await,
            Self::Keys { filter, sibling_count_above, object_size_above, include_tombstones } => {
                let filter = Some(filter.to_filter()?);
                let request = v1::FindKeysRequest {
                    filter,
                    sibling_count_above,
                    object_size_above,
                    include_tombstones,
                    ..Default::default()
                };
                print_keys(client, request, |page| &page.keys).await
            }
            Self::Tombs(filter) => {
                let request = v1::FindTombsRequest {
                    filter: Some(filter.to_filter()?),
                    ..Default::default()
                };
                print_keys(client, request, |page| &page.keys).await
            }
            Self::Clocks(filter) => {
                let request = v1::FetchClocksRangeRequest {
                    filter: Some(filter.to_filter()?),
                    ..Default::default()
                };
                print_keys(client, request, |page| &page.keys).await
            }
            Self::Erase(erase) => erase.run(client).await,
            Self::Reap(reap) => reap.run(client).await,
            Self::Repair { filter, job } => {
                let (filter, (rate_limit, reason, request_id)) =
                    (Some(filter.to_filter()?), job.fields());
                let started = client
                    .call(v1::RepairKeysRangeRequest { filter, rate_limit, reason, request_id })
                    .await?;
                job.follow.started(client, &started, &started.job_id, 0).await
            }
            Self::Repl { filter, peer, job } => {
                let (filter, (rate_limit, reason, request_id)) =
                    (Some(filter.to_filter()?), job.fields());
                let started = client
                    .call(v1::ReplKeysRangeRequest { filter, rate_limit, reason, request_id, peer })
                    .await?;
                job.follow.started(client, &started, &started.job_id, 0).await
            }
            Self::Tree { filter, hash_salt } => {
                let request = v1::MergeTreeRangeRequest {
                    filter: Some(filter.to_filter()?),
                    tree_size: filter.tree_size(),
                    hash_salt,
                };
                client
                    .format
                    .print(&client.call(request).await?, |tree| print_segments(&tree.branches))
            }
            Self::Root { n_val } => {
                let tree = client.call(v1::MergeRootNvalRequest { n_val }).await?;
                client.format.print(&tree, |tree| {
                    print_hashes("BRANCH", (0..).zip(tree.root.iter().copied()))
                })
            }
            Self::Branches { n_val, branches } => {
                let tree = client.call(v1::MergeBranchNvalRequest { n_val, branches }).await?;
                client.format.print(&tree, |tree| print_segments(&tree.branches))
            }
            Self::Segments { n_val, segments } => {
                let request = v1::FetchClocksNvalRequest { n_val, segments, ..Default::default() };
                print_keys(client, request, |page| &page.keys).await
            }
            Self::Buckets { bucket_type } => {
                super::buckets::list_buckets(client, bucket_type).await
            }
        }
    }
}
