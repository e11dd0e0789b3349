//! What every page is rendered from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kv_core::cluster::job::JobId;
use kv_core::scans::stats::Stats;
use kv_core::{Reason, Result, Stamp, View};
use maud::{Markup, html};
use parking_lot::Mutex;
use prost_types::Timestamp;
use proto::v1;

use super::history::History;
use super::memo::Memo;
use super::text::{brief, link, name, sentence, stamp};
use crate::Gateway;
use crate::status::AGREED_LAG_MAX;

/// The console matters most when there is no quorum, so it does not wait for one.
const CONTROL_PATIENCE: Duration = Duration::from_secs(2);
pub const ROWS: usize = 25;

/// A type and a bucket, which is empty for the whole type.
pub type BucketName = (String, String);

/// A result that was read from a share of the keys.
#[derive(Clone)]
pub struct Sampled<T> {
    pub found: T,
    /// What each count is to be multiplied by; 1 if they are exact.
    pub scale: u64,
}

#[derive(Default)]
pub struct Listing {
    pub names: BTreeSet<BucketName>,
    /// Why some are missing.
    pub problem: Option<String>,
}

/// What outlasts a request.
pub struct Shared {
    pub gateway: Gateway,
    pub history: History,
    pub listing: Memo<(), Arc<Listing>>,
    pub stats: Memo<BucketName, Result<Sampled<Stats>>>,
    pub ages: Memo<(BucketName, Duration), Result<Stats>>,
    pub keys_left: Memo<JobId, Result<(u64, Sampled<u64>)>>,
    /// The buckets that have been listed, so that one stays when it is emptied.
    pub seen: Mutex<BTreeSet<BucketName>>,
}

impl Shared {
    pub fn new(gateway: Gateway, history: History) -> Self {
        let (listing, stats, ages, keys_left, seen) = Default::default();
        Self { gateway, history, listing, stats, ages, keys_left, seen }
    }
}

pub struct Page<'a> {
    pub shared: &'a Shared,
    pub gateway: &'a Gateway,
    pub view: Arc<View>,
    pub status: v1::GetStatusResponse,
    pub now: Stamp,
    /// Those that no page knows are passed over, as a shared link may have gained some.
    parameters: BTreeMap<String, String>,
}

impl<'a> Page<'a> {
    pub fn new(shared: &'a Shared, query: &str) -> Self {
        let (gateway, node) = (&shared.gateway, &shared.gateway.node);
        let parameters = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let (view, status, now) = (node.view(), gateway.status(), node.clock.unchecked());
        Self { shared, gateway, view, status, now, parameters }
    }

    pub fn parameter(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }

    /// Whether the gateway follows a control quorum, so that its view is the present one.
    pub fn is_current(&self) -> bool {
        self.gateway.node.report().joined
            && self.now.since(self.view.times.agreed) <= AGREED_LAG_MAX
    }

    pub async fn ask_control<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = || Reason::NoLeader.because("the control members do not answer");
        if !self.is_current() {
            return Err(silent());
        }
        tokio::time::timeout(CONTROL_PATIENCE, call).await.map_err(|_| silent())?
    }

    /// How far from now it is, with the time itself as its title.
    pub fn when(&self, time: Option<Timestamp>) -> Markup {
        html! {
            @if let Some(at) = stamp(time) {
                time title=(super::text::time(time)) {
                    @if at > self.now.plus(Duration::from_secs(1)) { "in " (brief(at.since(self.now))) }
                    @else { (brief(self.now.since(at))) " ago" }
                }
            }
        }
    }

    /// A member or a peer, with its link.
    pub fn holder(&self, holder: &str) -> Markup {
        match self.status.peers.iter().find(|peer| peer.name == holder) {
            Some(peer) => link("peer", &[("id", &peer.cluster_id)], name(&peer.label)),
            None if self.view.topology.members.contains_key(holder) => {
                link("member", &[("name", holder)], name(holder))
            }
            None => name(holder),
        }
    }

    pub fn blockers<'b>(&self, blockers: impl IntoIterator<Item = &'b v1::Blocker>) -> Markup {
        html! {
            @for blocker in blockers {
                .blocker {
                    p {
                        strong { (self.holder(&blocker.holder)) }
                        @if let Some(since) = stamp(blocker.since) { ", for " (brief(self.now.since(since))) }
                        ": " (sentence(&blocker.reason))
                    }
                    p { span.quiet { "Remedy: " } (sentence(&blocker.remedy)) }
                }
            }
        }
    }
}
