//! `fold`.

use anyhow::Result;
use proto::v1::{self, ChangeMethod};
use tonic::{Response, Streaming};

use super::filter::FilterFlags;
use super::jobs::Follow;
use crate::client::{Client, confirm};
use crate::output;
use crate::pages::{Page, each_streamed};

#[derive(clap::Args)]
pub struct JobFlags {
    /// At most this many keys a second
    #[arg(long, value_name = "KEYS")]
    rate_limit: Option<u32>,
    /// Kept in the job's record and in the audit trail
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    #[command(flatten)]
    pub follow: Follow,
}

#[derive(clap::Args)]
pub struct Removal {
    #[command(flatten)]
    filter: FilterFlags,
    /// Count what matches, and change nothing
    #[arg(long, visible_alias = "dry-run")]
    count: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    job: JobFlags,
}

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
                            ebb fold erase crm --all-buckets --index customer=c42 --purge --wait")]
    Erase {
        #[command(flatten)]
        removal: Removal,
        /// Be done only when the values are in no file of any node
        #[arg(long)]
        purge: bool,
        /// Go ahead even if nothing in the buckets carries the index that --index names
        #[arg(long)]
        allow_unknown_index: bool,
    },
    /// Reap the tombstones that match, after counting them and asking
    Reap(Removal),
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

async fn print_keys<M: prost::Name + Page>(
    client: &Client,
    open: impl AsyncFnMut(String) -> tonic::Result<Response<Streaming<M>>>,
    keys: fn(&M) -> &[v1::KeyInfo],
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
    let print = async |page: M| {
        client.format.print(&page, |page| {
            output::table(std::mem::take(&mut header), keys(page).iter().map(row))
        })
    };
    each_streamed(open, print).await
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

fn is_incomplete(error: &anyhow::Error) -> bool {
    let reason = error.downcast_ref().map(|status| proto::from_status(status).reason);
    reason == Some(kv_core::Reason::CoverageIncomplete)
}

impl Removal {
    /// Counts, asks, and starts the job. `call` gives a response, and `read` its count, its job and
    /// the clusters that it reaches.
    async fn run<M: prost::Name>(
        &self,
        client: &Client,
        verb: &str,
        call: impl AsyncFn(ChangeMethod) -> Result<M>,
        read: fn(&M) -> (u64, &str, &[String]),
    ) -> Result<()> {
        let bucket = self.filter.buckets.resolve()?;
        let counted = match call(ChangeMethod::Count).await {
            // The job itself waits for the replicas that a count cannot do without.
            Err(error) if self.yes && !self.count && is_incomplete(&error) => None,
            counted => Some(counted?),
        };
        client.note_if_type(&bucket).await;
        let mut expected = 0;
        if let Some(counted) = &counted {
            let (count, _, reaches) = read(counted);
            if count == 0 {
                let nothing = output::plain(&format!("nothing in {bucket} matches"));
                eprintln!(
                    "Note: {nothing}. Names and terms must be spelled exactly as they were stored."
                );
            }
            if self.count {
                if !reaches.is_empty() {
                    eprintln!(
                        "Note: the count is this cluster's. The job would act{}.",
                        &output::reach(reaches)[1..]
                    );
                }
                return client.format.print(counted, |_| output::line(count));
            }
            confirm(
                &format!(
                    "{verb} {} of {bucket}{}",
                    output::count(count, "key"),
                    output::reach(reaches)
                ),
                self.yes,
            )?;
            expected = count;
        }
        let started = call(ChangeMethod::Job).await?;
        let (_, job_id, reaches) = read(&started);
        if counted.is_none() {
            confirm(
                &format!("{verb} the keys of {bucket} that match{}", output::reach(reaches)),
                true,
            )?;
        }
        self.job.follow.started(client, &started, job_id, expected).await
    }

    async fn erase(&self, client: &Client, purge: bool, allow_unknown_index: bool) -> Result<()> {
        let call = async |method: ChangeMethod| {
            let (filter, (rate_limit, reason, request_id)) =
                (Some(self.filter.to_filter()?), self.job.fields());
            let request = v1::EraseKeysRequest {
                filter,
                change_method: method.into(),
                rate_limit,
                reason,
                purge,
                request_id,
                allow_unknown_index,
            };
            Ok(client.folds().erase_keys(request).await?.into_inner())
        };
        self.run(client, if purge { "purge" } else { "erase" }, call, |erased| {
            (erased.count, &erased.job_id, &erased.reaches)
        })
        .await
    }

    async fn reap(&self, client: &Client) -> Result<()> {
        let call = async |method: ChangeMethod| {
            let (filter, (rate_limit, reason, request_id)) =
                (Some(self.filter.to_filter()?), self.job.fields());
            let request = v1::ReapTombsRequest {
                filter,
                change_method: method.into(),
                rate_limit,
                reason,
                request_id,
            };
            Ok(client.folds().reap_tombs(request).await?.into_inner())
        };
        self.run(client, "reap the tombstones of", call, |reaped| {
            (reaped.count, &reaped.job_id, &reaped.reaches)
        })
        .await
    }
}

impl JobFlags {
    pub fn fields(&self) -> (Option<u32>, String, Option<String>) {
        (self.rate_limit, self.reason.clone(), self.follow.request_id.clone())
    }
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut folds = client.folds();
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
                let open = async |page_token| {
                    folds.find_keys(v1::FindKeysRequest { page_token, ..request.clone() }).await
                };
                print_keys(client, open, |page| &page.keys).await
            }
            Self::Tombs(filter) => {
                let request = v1::FindTombsRequest {
                    filter: Some(filter.to_filter()?),
                    ..Default::default()
                };
                let open = async |page_token| {
                    folds.find_tombs(v1::FindTombsRequest { page_token, ..request.clone() }).await
                };
                print_keys(client, open, |page| &page.keys).await
            }
            Self::Clocks(filter) => {
                let request = v1::FetchClocksRangeRequest {
                    filter: Some(filter.to_filter()?),
                    ..Default::default()
                };
                let open = async |page_token| {
                    folds
                        .fetch_clocks_range(v1::FetchClocksRangeRequest {
                            page_token,
                            ..request.clone()
                        })
                        .await
                };
                print_keys(client, open, |page| &page.keys).await
            }
            Self::Erase { removal, purge, allow_unknown_index } => {
                removal.erase(client, purge, allow_unknown_index).await
            }
            Self::Reap(removal) => removal.reap(client).await,
            Self::Repair { filter, job } => {
                let (filter, (rate_limit, reason, request_id)) =
                    (Some(filter.to_filter()?), job.fields());
                let started = folds
                    .repair_keys_range(v1::RepairKeysRangeRequest {
                        filter,
                        rate_limit,
                        reason,
                        request_id,
                    })
                    .await?;
                job.follow.started(client, started.get_ref(), &started.get_ref().job_id, 0).await
            }
            Self::Repl { filter, peer, job } => {
                let (filter, (rate_limit, reason, request_id)) =
                    (Some(filter.to_filter()?), job.fields());
                let started = folds
                    .repl_keys_range(v1::ReplKeysRangeRequest {
                        filter,
                        rate_limit,
                        reason,
                        request_id,
                        peer,
                    })
                    .await?;
                job.follow.started(client, started.get_ref(), &started.get_ref().job_id, 0).await
            }
            Self::Tree { filter, hash_salt } => {
                let request = v1::MergeTreeRangeRequest {
                    filter: Some(filter.to_filter()?),
                    tree_size: filter.tree_size,
                    hash_salt,
                };
                client.format.print(folds.merge_tree_range(request).await?.get_ref(), |tree| {
                    print_segments(&tree.branches)
                })
            }
            Self::Root { n_val } => {
                let tree = folds.merge_root_nval(v1::MergeRootNvalRequest { n_val }).await?;
                client.format.print(tree.get_ref(), |tree| {
                    print_hashes("BRANCH", (0..).zip(tree.root.iter().copied()))
                })
            }
            Self::Branches { n_val, branches } => {
                let tree =
                    folds.merge_branch_nval(v1::MergeBranchNvalRequest { n_val, branches }).await?;
                client.format.print(tree.get_ref(), |tree| print_segments(&tree.branches))
            }
            Self::Segments { n_val, segments } => {
                let request = v1::FetchClocksNvalRequest { n_val, segments, ..Default::default() };
                let open = async |page_token| {
                    folds
                        .fetch_clocks_nval(v1::FetchClocksNvalRequest {
                            page_token,
                            ..request.clone()
                        })
                        .await
                };
                print_keys(client, open, |page| &page.keys).await
            }
            Self::Buckets { bucket_type } => {
                super::buckets::list_buckets(client, bucket_type).await
            }
        }
    }
}
