//! Which nodes a request for one key goes to.

use std::sync::Arc;

use bytes::Bytes;
use kv_core::quorum::{Quorum, Votes};
use kv_core::{Address, Name, Object, Result, Rules, Stamp, View, context};
use kv_rpc::Node;
use proto::internal::{Read, Write};

/// One key, with the view and the time that its request goes by.
#[derive(Clone)]
pub struct Key {
    pub node: Arc<Node>,
    pub view: Arc<View>,
    pub rules: Arc<Rules>,
    pub address: Address,
    pub now: Stamp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub node: Name,
    /// The primary that a fallback stands in for.
    pub hint_for: Option<Name>,
}

impl Target {
    pub fn is_primary(&self) -> bool {
        self.hint_for.is_none()
    }

    pub fn read(&self, address: &Address, head: bool) -> Read {
        Read {
            address: address.joined().to_owned(),
            hint_for: self.hint_for.as_deref().map(str::to_owned),
            head,
        }
    }

    pub fn write(&self, write: Write) -> Write {
        Write { hint_for: self.hint_for.as_deref().map(str::to_owned), ..write }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Route {
    /// In the order in which they are asked to coordinate: filled primaries, unfilled, fallbacks.
    pub targets: Vec<Target>,
    /// The fallbacks that are not in use, the most preferred last.
    spares: Vec<Name>,
}

impl Route {
    pub fn votes(&self) -> Votes {
        let primaries = self.targets.iter().filter(|target| target.is_primary()).count();
        Votes { replicas: self.targets.len(), primaries }
    }

    /// A fallback for a target that has failed.
    pub fn stand_in(&mut self, failed: &Target) -> Option<Target> {
        let primary = failed.hint_for.as_ref().unwrap_or(&failed.node);
        Some(Target { node: self.spares.pop()?, hint_for: Some(primary.clone()) })
    }

    /// Takes a target out, and a fallback in if there is one.
    pub fn replace(&mut self, failed: &Target) {
        self.targets.retain(|target| target != failed);
        let stand_in = self.stand_in(failed);
        self.targets.extend(stand_in);
    }
}

impl Key {
    pub fn new(node: &Arc<Node>, bucket_type: &str, bucket: &str, key: &str) -> Result<Self> {
        let address = Address::new(bucket_type, bucket, key)?;
        let (view, now) = node.serving()?;
        let rules = view.catalog.rules_at(&address)?.clone();
        Ok(Self { node: node.clone(), view, rules, address, now })
    }

    pub fn replicas(&self) -> usize {
        self.view.ring().replicas(self.rules.props.n_val)
    }

    fn quorum(&self, name: &str, requested: Option<&str>, of_bucket: Quorum) -> Result<Quorum> {
        let quorum = requested.map_or(Ok(of_bucket), |text| Quorum::parse(name, text))?;
        quorum.check(name, self.rules.props.n_val).map(|()| quorum)
    }

    pub fn read_quorum(&self, r: Option<&str>, pr: Option<&str>) -> Result<Votes> {
        let props = &self.rules.props;
        Ok(Votes::needed(
            self.quorum("r", r, props.r)?,
            self.quorum("pr", pr, props.pr)?,
            self.replicas(),
        ))
    }

    pub fn write_quorum(&self, w: Option<&str>, pw: Option<&str>) -> Result<Votes> {
        let props = &self.rules.props;
        Ok(Votes::needed(
            self.quorum("w", w, props.w)?,
            self.quorum("pw", pw, props.pw)?,
            self.replicas(),
        ))
    }

    /// The history in a client's context; `None` if there is none.
    pub fn decode_context(&self, context: &[u8]) -> Result<Option<Object>> {
        context::decode(
            &self.address,
            context,
            self.now.plus(2 * self.view.topology.max_clock_offset),
        )
    }

    pub fn context(&self, seen: &Object) -> Bytes {
        context::encode(&self.address, seen)
    }

    pub fn write_route(&self) -> Route {
        let (ring, props) = (self.view.ring(), &self.rules.props);
        let partition = ring.partition(&self.address);
        let primaries = ring.primaries(partition, props.n_val).iter();
        let mut route = Route {
            targets: primaries.map(|node| Target { node: node.clone(), hint_for: None }).collect(),
            spares: Vec::new(),
        };
        if props.sloppy_quorum {
            let fallbacks = ring.fallbacks(partition, props.n_val).iter().rev();
            route.spares = fallbacks.filter(|node| self.node.is_storing(node)).cloned().collect();
        }
        let down: Vec<_> = route
            .targets
            .iter()
            .filter(|target| !self.node.is_storing(&target.node))
            .cloned()
            .collect();
        route.targets.sort_by_key(|target| !self.view.topology.is_filled(&target.node));
        down.iter().for_each(|target| route.replace(target));
        route
    }

    pub fn read_route(&self) -> Route {
        let mut route = self.write_route();
        route
            .targets
            .retain(|target| !target.is_primary() || self.view.topology.is_filled(&target.node));
        route
    }
}
