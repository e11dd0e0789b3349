//! How a control member starts.
//!
//! 1. With a log, it first hears from a majority. If they know its id to have applied more than
//!    the log holds, the log is an old copy, and it starts again under a new id.
//! 2. Without one, it waits to be added as a learner; but if every initial member is blank,
//!    the first control member among them starts the Raft group.
//! 3. If the others have only just started too, it stands for election at once.
//!
//! Invariant: no Raft id votes with a log that has lost entries.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kv_cluster::Node;
use kv_cluster::release::Company;
use kv_core::cluster::member::Role;
use kv_core::cluster::report::Report;
use kv_core::control::{IfRestored, needs_another_voter};
use kv_core::{Name, Reason, Result};
use kv_scrub::Scrubber;
use kv_store::{Disk, on_disk};
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, Config, SnapshotPolicy};
use tokio::time::Instant;

use crate::control::{Control, Raft, Running, Settings};
use crate::leader::{Ticker, Voters};
use crate::log_store::LogStore;
use crate::machine::Machine;
use crate::network::Network;
use crate::types::raft_failed;

const POLL: Duration = Duration::from_millis(25);
/// A member that is to keep its log whatever it is waits this long to hear of a recovery.
const LAST_CALL: Duration = Duration::from_secs(3);
/// Together these take about one election timeout, after which openraft stands by itself.
const EARLY_CAMPAIGNS: usize = 8;

fn fenced() -> kv_core::Error {
    Reason::WrongCluster.because(
        "the cluster has been recovered without this member; start it again, and it rejoins as if \
         its disk had been lost",
    )
}

fn raft_config() -> Result<Config> {
    let config = Config {
        // openraft wakes five times in each interval, on every member and idle or not.
        heartbeat_interval: 500,
        election_timeout_min: 1500,
        election_timeout_max: 3000,
        install_snapshot_timeout: 10_000,
        // How often the state machine is asked; it declines while a snapshot costs too much.
        snapshot_policy: SnapshotPolicy::LogsSinceLast(512),
        max_in_snapshot_log_to_keep: 512,
        enable_pre_vote: Some(true),
        // A rollback too recent for step 1 to see must not take the leader down.
        allow_log_reversion: Some(true),
        // Nor may a leader resume its term: it could give other commands the ids that it has lost.
        enable_leader_restore: Some(false),
        ..Config::default()
    };
    config.validate().map_err(raft_failed)
}

/// The members and voters that a control store knows of. It changes no file.
pub fn company_on_disk(path: &Path) -> Result<Company> {
    let view =
        crate::machine::replay(&kv_store::inspect(path, &[crate::commands::LOG], false)?)?.0.view;
    let members = view.topology.members.iter();
    Ok(Company {
        addresses: members.map(|(name, member)| (name.clone(), member.address.clone())).collect(),
        voters: view.times.voters,
    })
}

impl Control {
    /// Opens the store, and starts Raft once that is known to be safe.
    pub fn start(
        node: &Arc<Node>,
        disk: &Arc<dyn Disk>,
        path: &Path,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let (disk, path, (log, running, spread)) =
            (disk.clone(), path.to_owned(), Default::default());
        let control =
            Arc::new(Self { node: node.clone(), settings, disk, path, log, running, spread });
        if control.settings.if_restored == IfRestored::Keep {
            kv_store::pardon(&*control.disk, &control.path)?;
        }
        let opened = match control.open() {
            Err(error) if error.reason == Reason::Corrupt => {
                tracing::error!(%error, "the control store cannot be used");
                None
            }
            opened => Some(opened?),
        };
        let starting = control.clone();
        node.spawn(async move {
            // Raft is stopped on purpose only after the node is.
            if let Err(error) = starting.run(opened).await
                && !starting.node.stopping.is_cancelled()
            {
                starting.node.fail(error);
            }
        });
        Ok(control)
    }

    fn open(&self) -> Result<(LogStore, Machine)> {
        self.node.edit_report(|report| report.awaits_seat = true);
        let log = LogStore::open(
            &self.disk,
            &self.path,
            &self.node.name,
            self.node.random.number(),
            self.settings.if_restored,
        )?;
        self.node.edit_report(|report| {
            report.member.raft_id = Some(log.raft_id);
            report.has_log = log.durable_len() > 0;
        });
        let (node, published) = (self.node.clone(), log.clone());
        let publish = move |view: kv_core::View| {
            let applied = view.version.min(published.durable_len().saturating_sub(1));
            node.edit_report(|report| report.applied = applied);
            node.install_view(view);
        };
        *self.log.lock() = Some(log.clone());
        Ok((log.clone(), Machine::open(log, Arc::new(publish))?))
    }

    async fn run(self: &Arc<Self>, opened: Option<(LogStore, Machine)>) -> Result<()> {
        let (log, machine) = match opened {
            Some(opened) if !self.is_rolled_back(&opened.0).await => opened,
            unusable => {
                drop(unusable);
                self.replace_log().await?
            }
        };
        self.node.watch_store(Role::Control, log.owner.probe());
        let (id, network) = (log.raft_id, Network(self.node.clone(), log.clone()));
        let raft = Raft::new(id, Arc::new(raft_config()?), network, log.clone(), machine.clone());
        let raft = raft.await.map_err(raft_failed)?;
        let running =
            Running { id, raft: raft.clone(), machine, log: log.clone(), scrubs: Arc::default() };
        let running = self.running.get_or_init(|| running);
        self.node.spawn_worker(Scrubber::new(&self.node, running.clone(), &running.scrubs));
        self.node.spawn_worker(Ticker(self.clone()));
        self.node.spawn_worker(crate::retention::Trimmer {
            control: self.clone(),
            was_due: kv_core::Stamp::MIN,
        });
        self.node.spawn_worker(crate::hold_jobs::HoldJobs(self.clone()));
        self.node.spawn_worker(crate::lapses::Lapses::new(self.clone()));
        self.node.spawn_worker(Voters(self.clone()));
        self.node.spawn_worker(crate::spread::Spreader::new(self.clone()));
        let is_restart = log.durable_len() > 0;

        while log.durable_len() == 0 && self.node.cluster_id().is_none() {
            if let Some(voters) = self.founding_voters()
                && let Err(error) = raft.initialize(voters).await
            {
                tracing::warn!(%error, "cannot start the Raft group");
            }
            tokio::time::sleep(POLL).await;
        }
        self.node.edit_report(|report| report.has_log = log.durable_len() > 0);

        let campaigns = if is_restart { EARLY_CAMPAIGNS } else { 0 };
        let seated = async {
            tokio::try_join!(self.campaign_early(&raft, campaigns), self.await_seat(&raft, id))
        };
        tokio::select! {
            biased;
            _ = self.node.view_where(|view| view.fences_log(log.durable_len())) => Err(fenced()),
            stopped = seated => stopped.map(drop),
        }
    }

    /// Reports this member ready once it is in the group, and returns when Raft stops.
    async fn await_seat(&self, raft: &Raft, id: u64) -> Result<()> {
        let mut metrics = raft.metrics();
        loop {
            let has_seat = {
                let metrics = metrics.borrow_watched();
                metrics.running_state.clone().map_err(raft_failed)?;
                let config = &metrics.membership_config;
                let own_ids = config.nodes().filter(|(_, node)| node.addr == *self.node.name);
                let view = self.node.view();
                let members = view.topology.with_role(Role::Control).count();
                // A learner that is about to vote is not yet what the quorum may rest on.
                let is_placed = match &config.get_joint_config()[..] {
                    [voters] => voters.contains(&id) || !needs_another_voter(members, voters.len()),
                    _ => false,
                };
                (own_ids.map(|(id, _)| *id).eq([id]) && is_placed)
                    || view.topology.is_leaving(&self.node.name)
            };
            if has_seat && self.node.report().awaits_seat {
                self.node.edit_report(|report| report.awaits_seat = false);
                self.node.ping_all();
            }
            if metrics.changed().await.is_err() {
                return Ok(());
            }
        }
    }

    /// After a stop of the whole cluster there is no leader whose silence has to be waited out.
    async fn campaign_early(&self, raft: &Raft, campaigns: usize) -> Result<()> {
        let has_joined = |name: &Name| self.node.contact(name).current().is_some_and(|r| r.joined);
        for _ in 0..campaigns {
            // At random, so that two seldom stand together.
            tokio::time::sleep(POLL.mul_f64(2.0 + 12.0 * self.node.random.fraction())).await;
            let view = self.node.view();
            if view.topology.with_role(Role::Control).chain(self.node.seeds.keys()).any(has_joined)
            {
                break;
            }
            let with_pre_vote = true;
            raft.trigger().elect(with_pre_vote).await.map_err(raft_failed)?;
        }
        Ok(())
    }

    async fn is_rolled_back(&self, log: &LogStore) -> bool {
        let (length, keeps) = (log.durable_len(), self.settings.if_restored == IfRestored::Keep);
        if length == 0 {
            return false;
        }
        let began = Instant::now();
        loop {
            let view = self.node.view();
            if view.fences_log(length)
                || (!keeps && view.outdates_log(&self.node.name, log.raft_id, length))
            {
                return true;
            }
            let controls = view.topology.with_role(Role::Control);
            let controls = Vec::from_iter(controls.filter(|name| !view.topology.is_lost(name)));
            let heard = controls.iter().filter(|name| self.node.contact(name).up).count();
            let has_seeds_to_hear = controls.is_empty()
                && self.node.seeds.keys().filter(|name| self.node.contact(name).up).count() * 2
                    <= self.node.seeds.len();
            let has_waited = keeps && began.elapsed() > LAST_CALL;
            if (heard * 2 >= controls.len() && !has_seeds_to_hear) || has_waited {
                return false;
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Starts again under a new id, once the others have shown that they can do without the log.
    async fn replace_log(self: &Arc<Self>) -> Result<(LogStore, Machine)> {
        self.node.report_trouble(
            "control",
            "its control store is an old copy or corrupt, and no majority runs without it"
                .to_owned(),
            "start the other control members; if all are old copies, set storage.if_restored=keep",
        );
        // A later view than this member's own may still be from before the others lost their quorum.
        let (stale, began) = (self.node.view().times.agreed, Instant::now());
        let since = || stale.max(self.node.clock.unchecked().minus(began.elapsed()));
        self.node.view_where(|view| view.times.agreed > since()).await;
        self.node.clear_trouble("control");
        tracing::warn!("replacing a control store that is an old copy or corrupt");
        *self.log.lock() = None;
        let control = self.clone();
        on_disk(&*self.disk, move || {
            control.disk.remove_store(&control.path)?;
            control.open()
        })
        .await
    }

    /// The first voters, if it is for this member to start the group.
    fn founding_voters(&self) -> Option<BTreeMap<u64, BasicNode>> {
        let founders =
            self.founders().filter(|founders| founders.values().all(Report::is_blank))?;
        let voters =
            || founders.iter().filter_map(|(name, report)| Some((report.member.raft_id?, name)));
        let is_first = *voters().next()?.1 == self.node.name;
        is_first.then(|| voters().map(|(id, name)| (id, BasicNode::new(name))).collect())
    }
}
