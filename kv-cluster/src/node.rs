//! This process as a member of its cluster.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use http::HeaderValue;
use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::job::JobId;
use kv_core::cluster::member::Member;
use kv_core::cluster::purges::Purges;
use kv_core::cluster::report::Report;
use kv_core::cluster::view::ViewUpdate;
use kv_core::{Error, Name, Reason, Result, Stamp, View, ensure};
use kv_rpc::{Channel, Network, Reloading, Tls};
use parking_lot::{Mutex, RwLock};
use proto::internal::{PipeRequest, PipeResponse};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::background::Background;
use crate::clock::Clock;
use crate::contact::Remote;
use crate::metrics::Metrics;
use crate::random::Random;

/// How long a call waits for a view that another member already has.
const VIEW_WAIT: Duration = Duration::from_secs(3);

/// Who a process is when it starts.
pub struct Identity {
    pub name: Name,
    pub member: Member,
    /// The cluster that its data directory belongs to, if it has one.
    pub cluster_id: Option<String>,
    /// The initial members and their cluster addresses.
    pub seeds: BTreeMap<Name, String>,
    /// For the cluster port.
    pub tls: Option<Arc<Reloading<Tls>>>,
    /// Holds until the cluster's own is known.
    pub max_clock_offset: Duration,
}

/// All that a process learns of the world without a disk. The simulator has its own of each.
pub struct Surroundings {
    pub clock: Clock,
    pub random: Random,
    pub network: Arc<dyn Network>,
}

/// The latest purge, and those that are open, with how many keys each has found. While these stay the
/// same, so do all of them.
type Edition = (JobId, Vec<(JobId, usize)>);

/// Takes reads and writes with no encoding.
pub type OwnStore = Box<dyn Fn(PipeRequest) -> BoxFuture<'static, PipeResponse> + Send + Sync>;

pub struct Node {
    pub name: Name,
    pub seeds: BTreeMap<Name, String>,
    pub clock: Clock,
    pub random: Random,
    pub metrics: Metrics,
    pub background: Background,
    /// Set if this process has a vnode.
    pub own_store: OnceLock<OwnStore>,
    /// Cancelled first: the public port finishes its calls and takes no more.
    pub draining: CancellationToken,
    /// Cancelled last: workers and the cluster port stop.
    pub stopping: CancellationToken,
    pub(crate) remotes: RwLock<BTreeMap<Name, Arc<Remote>>>,
    pub(crate) tls: Option<Arc<Reloading<Tls>>>,
    pub(crate) local_routes: OnceLock<Channel>,
    pub(crate) cluster: OnceLock<HeaderValue>,
    pub(crate) report: RwLock<Report>,
    pub network: Arc<dyn Network>,
    /// One of its stores has stalled, or come back.
    pub(crate) stalls: Notify,
    pub(crate) garbage_since: Mutex<BTreeMap<&'static str, Stamp>>,
    pub(crate) purges: tokio::sync::Mutex<Option<(Edition, Arc<Purges>)>>,
    default_max_clock_offset: Duration,
    view: watch::Sender<Arc<View>>,
    failure: Mutex<Option<Error>>,
}

impl Node {
    pub fn new(identity: Identity, surroundings: Surroundings) -> Arc<Self> {
        let Surroundings { clock, random, network } = surroundings;
        let Identity { name, member, cluster_id, seeds, tls, max_clock_offset } = identity;
        let node = Self {
            report: RwLock::new(Report { name: name.clone(), member, ..Report::default() }),
            name,
            seeds,
            tls,
            clock,
            metrics: Metrics::default(),
            background: Background::default(),
            own_store: OnceLock::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            remotes: RwLock::default(),
            local_routes: OnceLock::new(),
            cluster: OnceLock::new(),
            random,
            network,
            stalls: Notify::new(),
            garbage_since: Mutex::default(),
            purges: Default::default(),
            default_max_clock_offset: max_clock_offset,
            view: watch::Sender::default(),
            failure: Mutex::default(),
        };
        node.adopt_cluster(cluster_id.as_deref());
        Arc::new(node)
    }

    pub fn cluster_id(&self) -> Option<&str> {
        self.cluster.get().and_then(|id| id.to_str().ok())
    }

    fn adopt_cluster(&self, id: Option<&str>) {
        if let Some(id) = id.and_then(|id| HeaderValue::from_str(id).ok()) {
            self.cluster.get_or_init(|| id);
        }
    }

    pub(crate) fn check_cluster(&self, theirs: Option<&str>) -> Result<()> {
        if let (Some(ours), Some(theirs)) = (self.cluster_id(), theirs) {
            let name = &self.name;
            ensure!(ours == theirs, WrongCluster, "{name} belongs to cluster {ours}, not {theirs}");
        }
        Ok(())
    }

    pub fn max_clock_offset(&self) -> Duration {
        let topology = &self.view.borrow().topology;
        let formed = topology.cluster_id.is_some();
        if formed { topology.max_clock_offset } else { self.default_max_clock_offset }
    }

    /// The latest view, which may be stale until the node has joined.
    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn layout(&self) -> u64 {
        self.view.borrow().topology.layout
    }

    /// The view and the time, if this node may serve by them.
    pub fn serving(&self) -> Result<(Arc<View>, Stamp)> {
        let waits =
            |blocker: Blocker| Reason::NotReady.because(blocker.reason).and(&blocker.remedy);
        let now = self.clock.now().map_err(|error| self.upgrade_blocker().map_or(error, waits))?;
        ensure!(
            self.report.read().joined,
            NotReady,
            "{} has left the cluster, or has not reached a majority of the control members yet; \
             use another node, or wait",
            self.name
        );
        Ok((self.view(), now))
    }

    /// Takes a view if it is later than the present one.
    pub fn install_view(&self, view: View) {
        self.replace_view(|present| (view.version > present.version).then_some(view));
    }

    pub(crate) fn update_view(&self, update: Option<ViewUpdate>) {
        self.replace_view(|present| present.updated(update?));
    }

    fn replace_view(&self, next: impl FnOnce(&View) -> Option<View>) {
        self.view.send_if_modified(|present| {
            let is_ours =
                |next: &View| self.check_cluster(next.topology.cluster_id.as_deref()).is_ok();
            let Some(next) = next(present).filter(is_ours) else { return false };
            self.adopt_cluster(next.topology.cluster_id.as_deref());
            *present = Arc::new(next);
            true
        });
    }

    /// Waits for a view that meets a condition. No lock is held while that is tested, so it may
    /// look at the node.
    pub async fn view_where(&self, condition: impl Fn(&View) -> bool) -> Arc<View> {
        let mut views = self.view.subscribe();
        loop {
            let view = views.borrow_and_update().clone();
            if condition(&view) {
                return view;
            }
            drop(view);
            views.changed().await.expect("the node owns the sender");
        }
    }

    /// A view at least as late as one that another member has used.
    pub async fn view_from(&self, version: u64) -> Result<Arc<View>> {
        let view = self.view();
        if view.version >= version {
            return Ok(view);
        }
        self.ping_all();
        let caught_up = self.view_where(|view| view.version >= version);
        tokio::time::timeout(VIEW_WAIT, caught_up).await.map_err(|_| {
            Reason::NotReady.because(format!("{} has an outdated view of the cluster", self.name))
        })
    }

    /// What this node tells the others.
    pub fn report(&self) -> Report {
        let mut report = self.report.read().clone();
        report.cluster_id = self.cluster_id().map(str::to_owned);
        report.view_version = self.view.borrow().version;

        report.clock_verdict = self.clock.verdict();
        report.clock = self.clock.unchecked();
        report
    }

    pub fn edit_report(&self, edit: impl FnOnce(&mut Report)) {
        edit(&mut self.report.write());
    }

    /// Shows a problem of this node's in the cluster's status, until it is cleared.
    pub fn report_trouble(&self, topic: &str, reason: String, remedy: &str) {
        let troubles = &mut self.report.write().troubles;
        let since = troubles.get(topic).map(|known| known.since).unwrap_or_else(|| {
            tracing::warn!(remedy, "{reason}");
            self.clock.unchecked()
        });
        troubles.insert(topic.to_owned(), Blocker::new(&self.name, since, reason, remedy));
    }

    pub fn clear_trouble(&self, topic: &str) {
        self.report.write().troubles.remove(topic);
    }

    /// Shuts the process down because it cannot go on.
    pub fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
        self.draining.cancel();
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Brings the gauges that are derived from the view up to date.
    pub fn refresh_metrics(&self) {
        let (view, now) = (self.view(), self.clock.unchecked());
        let lag = |time: Stamp| time.known().map_or(self.clock.uptime(), |time| now.since(time));
        let peers = || view.topology.peers.values();
        self.metrics
            .peer_lag_seconds
            .set(peers().map(|peer| self.lag(&view, peer)).max().unwrap_or_default().as_secs_f64());
        self.metrics
            .peer_backlog_bytes
            .set(peers().map(|peer| self.backlog(&view, peer).bytes).sum::<u64>() as i64);
        self.metrics.settled_lag_seconds.set(lag(self.settled_everywhere(&view)).as_secs_f64());
        let feeds = || view.times.feeds.values();
        let feed_lag = feeds().map(|feed| feed.lag(now)).max().unwrap_or_default();
        self.metrics.feed_lag_seconds.set(feed_lag.as_secs_f64());
        self.metrics.feed_waiting_events.set(feeds().map(|it| it.waiting_events() as i64).sum());
        self.metrics.agreed_lag_seconds.set(lag(view.times.agreed).as_secs_f64());
        let oldest = self.garbage_since.lock().values().copied().fold(now, Stamp::min);
        self.metrics.oldest_garbage_seconds.set(now.since(oldest).as_secs_f64());
        self.metrics.erase_within_seconds.set(self.deadline().0.as_secs_f64());
        self.metrics.backup_age_seconds.set(lag(view.times.last_backup).as_secs_f64());
        let every = view.backup_schedule().map(|it| it.every).unwrap_or_default();
        self.metrics.backup_every_seconds.set(every.as_secs_f64());
        let down = view.topology.members.keys().filter(|name| !self.contact(name).up);
        self.metrics.members_down.set(down.count() as i64);
        let blocked = view.jobs.values().filter(|job| !job.progress.blockers.is_empty());
        self.metrics.jobs_blocked.set(blocked.count() as i64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_condition_on_the_view_holds_no_lock() {
        let (member, cluster_id, seeds, tls, max_clock_offset) = Default::default();
        let identity =
            Identity { name: "n1".into(), member, cluster_id, seeds, tls, max_clock_offset };
        let (clock, random) = (Clock::new(Stamp::default), Random::seeded(1));
        let node =
            Node::new(identity, Surroundings { clock, random, network: Arc::new(kv_rpc::Tcp) });
        let met = node.view_where(|view| {
            node.install_view(View { version: 1, ..View::default() });
            view.version == 1
        });
        assert_eq!(met.await.version, node.report().view_version);
    }
}
