//! Which members are up, and how this node calls one.

use std::sync::Arc;
use std::time::Duration;

use kv_core::cluster::clock_guard::Verdict;
use kv_core::cluster::report::Report;
use kv_core::{Name, Reason, Result};
use kv_rpc::{Dialer, Link};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Response, Status};

use crate::contact::{Channels, ClockSample, Contact, Remote};
use crate::node::Node;

impl Node {
    pub(crate) fn remote(&self, name: &Name) -> Arc<Remote> {
        if let Some(remote) = self.remotes.read().get(name) {
            return remote.clone();
        }
        let contact = Mutex::new(Contact { since: self.clock.unchecked(), ..Contact::default() });
        let new = || Arc::new(Remote { contact, ..Remote::default() });
        self.remotes.write().entry(name.clone()).or_insert_with(new).clone()
    }

    pub fn contact(&self, name: &Name) -> Contact {
        if *name != self.name {
            return self.remote(name).contact.lock().clone();
        }
        let report = self.report();
        let sample =
            ClockSample { at: Instant::now(), clock: report.clock, uncertainty: Duration::ZERO };
        let since = report.clock.minus(self.clock.uptime());
        Contact {
            up: true,
            has_called: true,
            since,
            report: Some(Arc::new(report)),
            sample: Some(sample),
        }
    }

    fn is(&self, name: &Name, test: impl Fn(&Report) -> bool) -> bool {
        if *name == self.name {
            return test(&self.report.read()) && self.clock.verdict() == Verdict::Trusted;
        }
        self.remotes.read().get(name).is_some_and(|r| r.contact.lock().current().is_some_and(test))
    }

    /// Whether a member is up, has joined, and has a good clock.
    pub fn is_serving(&self, name: &Name) -> bool {
        self.is(name, Report::is_serving)
    }

    /// Whether, besides, its store takes writes.
    pub fn is_storing(&self, name: &Name) -> bool {
        self.is(name, Report::is_storing)
    }

    /// Whether, besides, its store counts in reads.
    pub fn is_readable(&self, name: &Name, view: &kv_core::View) -> bool {
        view.topology.is_filled(name) && self.is_storing(name)
    }

    /// What a member says of itself beats the initial list, which beats a view that may be old.
    pub(crate) fn address_of(&self, name: &Name) -> Option<String> {
        let said = self.remote(name).contact.lock().current().map(|r| r.member.address.clone());
        let viewed = || self.view().topology.members.get(name).map(|member| member.address.clone());
        said.or_else(|| self.seeds.get(name).cloned()).or_else(viewed)
    }

    pub fn dialer(&self) -> Dialer {
        Dialer::new(self.network.clone(), self.tls.as_ref().map(|tls| tls.get()))
    }

    pub(crate) fn link(&self, name: &Name, for_pings: bool) -> Result<Link> {
        if *name == self.name {
            let starting = || Reason::NotReady.because("the node is starting");
            return Ok(Link::new(self.local_routes.get().ok_or_else(starting)?.clone(), None, 0));
        }
        let unknown = || Reason::Unreachable.because(format!("the address of {name} is unknown"));
        let address = self.address_of(name).ok_or_else(unknown)?;
        let remote = self.remote(name);
        let (mut slot, dialer) = (remote.channels.lock(), self.dialer());
        let channels = match slot.take() {
            Some(channels) if channels.address == address && channels.dialer == dialer => channels,
            _ => Channels {
                id: self.random.number(),
                pings: dialer.dial(&address)?,
                data: dialer.dial(&address)?,
                address,
                dialer,
            },
        };
        let channel = if for_pings { channels.pings.clone() } else { channels.data.clone() };
        Ok(Link::new(channel, self.cluster.get().cloned(), slot.insert(channels).id))
    }

    /// Calls a member, giving up when the time is over or the member is found to be down.
    pub async fn call<T, F>(
        &self,
        name: &Name,
        limit: Duration,
        call: impl FnOnce(Link) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let remote = self.remote(name);
        let went_down = remote.went_down.notified();
        if *name != self.name && !remote.contact.lock().up {
            return Err(Reason::Unreachable.because(format!("{name} is down")));
        }
        self.metrics.member_calls.inc();
        let link = self.link(name, false)?;
        let error = tokio::select! {
            answer = call(link) => match answer {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => proto::from_status(&status),
            },
            () = went_down => Reason::NoAnswer.because("it stopped answering"),
            () = tokio::time::sleep(limit) => Reason::NoAnswer.because("it did not answer in time"),
        };
        if matches!(error.reason, Reason::Unreachable | Reason::NoAnswer) {
            remote.ping_now.notify_one();
            return Err(error.reason.because(format!("{name}: {error}")));
        }
        Err(error)
    }

    /// The one of `candidates` that is responsible for `work`, among those that serve. Members
    /// that see the same health agree on it, and little moves when one comes or goes.
    pub fn responsible<'a>(
        &self,
        candidates: impl Iterator<Item = &'a Name>,
        work: u64,
    ) -> Option<&'a Name> {
        let serving = candidates.filter(|name| self.is_serving(name));
        serving.max_by_key(|name| xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), work))
    }
}
