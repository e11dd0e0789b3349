//! Which nodes a request for one key goes to.

use std::sync::Arc;

use bytes::Bytes;
use kv_core::base::quorum::{Quorum, Votes};
use kv_core::layout::ring::Ring;
use kv_core::replication::context;
use kv_core::{Address, Name, Object, Result, Rules, Stamp, View};
use kv_replicas::{Haste, Lanes};
use proto::internal::{KeyClaim, Read, Write};

/// One key, with the view and the time that its request goes by.
#[derive(Clone)]
pub struct Key {
    pub lanes: Arc<Lanes>,
    pub view: Arc<View>,
    pub rules: Arc<Rules>,
    pub address: Address,
    pub now: Stamp,
    /// What its reads ask of the primaries.
    pub claim: Option<KeyClaim>,
}

/// What a caller asks for, before the number of replicas is known.
#[derive(Clone, Copy, Debug)]
pub struct Asked {
    pub any: Quorum,
    pub primary: Quorum,
}

impl Asked {
    pub fn of(self, replicas: usize) -> Votes {
        Votes::needed(self.any, self.primary, replicas)
    }
}

/// Something for the ring that is read, and for the other one while partitions move.
pub type ByRing<T> = [T; 2];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub node: Name,
    /// The primary that a fallback stands in for.
    pub hint_for: Option<Name>,
    /// Whose quorum it counts in.
    pub rings: ByRing<bool>,
}

impl Target {
    pub fn new(node: &Name, hint_for: Option<&Name>) -> Self {
        Self { node: node.clone(), hint_for: hint_for.cloned(), rings: [true, false] }
    }

    pub fn is_primary(&self) -> bool {
        self.hint_for.is_none()
    }

    pub fn count_in(&self, votes: &mut ByRing<Votes>) {
        let counted = votes.iter_mut().zip(self.rings).filter(|(_, counts)| *counts);
        counted.for_each(|(votes, _)| votes.add(self.is_primary()));
    }

    pub fn read(&self, address: &Address, head: bool) -> Read {
        let hint_for = self.hint_for.as_deref().map(str::to_owned);
        Read { address: address.joined().to_owned(), hint_for, head, claim: None }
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
    unused: Vec<Name>,
}

impl Route {
    pub fn votes(&self) -> ByRing<Votes> {
        let mut votes = ByRing::default();
        self.targets.iter().for_each(|target| target.count_in(&mut votes));
        votes
    }

    /// Whether only primaries of one ring are asked, so that any of them counts as much as another.
    fn is_even(&self) -> bool {
        self.targets.iter().all(|target| target.is_primary() && target.rings == [true, false])
    }

    /// The quorum is expected from `first`, this node, and those whose names follow its own. So a
    /// gateway needs the same few lanes for all keys, and their batches are full.
    pub fn haste(&self, of: &Target, first: Option<&Target>, own: &Name, needed: Votes) -> Haste {
        let group = |it: &Target| (Some(it) != first, it.node < *own);
        let place = (group(of), &of.node);
        let before = self.targets.iter().filter(|it| (group(it), &it.node) < place).count();
        match before >= needed.replicas.max(needed.primaries) && self.is_even() {
            true => Haste::Spare,
            false => Haste::Needed,
        }
    }

    /// Has a node coordinate, if it is one of the primaries.
    pub fn begin_at(&mut self, node: &Name) {
        let at = self.targets.iter().position(|target| target.node == *node);
        if let Some(at) = at.filter(|_| self.is_even()) {
            self.targets[..=at].rotate_right(1);
        }
    }

    /// A fallback for a target that has failed.
    pub fn stand_in(&mut self, failed: &Target) -> Option<Target> {
        let hint_for = Some(failed.hint_for.as_ref().unwrap_or(&failed.node).clone());
        Some(Target { node: self.unused.pop()?, hint_for, rings: failed.rings })
    }

    /// Takes a target out, and a fallback in if there is one.
    pub fn replace(&mut self, failed: &Target) {
        self.targets.retain(|target| target != failed);
        let stand_in = self.stand_in(failed);
        self.targets.extend(stand_in);
    }
}

impl Key {
    pub fn new(lanes: &Arc<Lanes>, bucket_type: &str, bucket: &str, key: &str) -> Result<Self> {
        crate::tokens::check_type(Some(bucket_type))?;
        let address = Address::new(bucket_type, bucket, key)?;
        let (view, now) = lanes.node.serving()?;
        let rules = view.catalog.existing(address.bucket_type())?.rules(Some(bucket)).clone();
        Ok(Self { lanes: lanes.clone(), view, rules, address, now, claim: None })
    }

    pub fn for_writing(
        lanes: &Arc<Lanes>,
        bucket_type: &str,
        bucket: &str,
        key: &str,
    ) -> Result<Self> {
        let key = Self::new(lanes, bucket_type, bucket, key)?;
        let allowed = key.view.check_writable(key.address.bucket_type());
        kv_cluster::planted!("against-the-link", let allowed = Ok(()));
        allowed.map(|()| key)
    }

    /// Moves the view and the time on.
    pub fn refresh(&mut self) -> Result<()> {
        let (view, now) = self.lanes.node.serving()?;
        if view.catalog.changed_at != self.view.catalog.changed_at {
            self.rules = view.catalog.rules_at(&self.address)?.clone();
        }
        (self.view, self.now) = (view, now);
        Ok(())
    }

    /// Whether partitions have changed hands since its view, so that its quorums prove nothing.
    pub fn is_outdated(&self) -> bool {
        self.lanes.node.layout() != self.view.topology.layout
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
        let (any, primary) = (self.quorum("r", r, props.r)?, self.quorum("pr", pr, props.pr)?);
        Ok(Votes::needed(any, primary, self.replicas()))
    }

    /// For a read that a write depends on: at least a majority.
    pub fn majority(&self, asked: Votes) -> Votes {
        Votes { replicas: asked.replicas.max(Quorum::Majority.of(self.replicas())), ..asked }
    }

    pub fn write_quorum(&self, w: Option<&str>, pw: Option<&str>) -> Result<Asked> {
        let props = &self.rules.props;
        Ok(Asked { any: self.quorum("w", w, props.w)?, primary: self.quorum("pw", pw, props.pw)? })
    }

    /// The history in a client's context; `None` if there is none.
    pub fn decode_context(&self, context: &[u8]) -> Result<Option<Object>> {
        let latest = self.now.plus(2 * self.view.topology.max_clock_offset);
        context::decode(&self.address, context, latest)
    }

    pub fn context(&self, seen: &Object) -> Bytes {
        context::encode(&self.address, seen, &self.rules, self.now)
    }

    fn route<'a>(&self, rings: impl Iterator<Item = &'a Ring> + Clone) -> Route {
        let (partition, props) = (self.view.ring().partition(&self.address), &self.rules.props);
        let mut route = Route::default();
        for (side, ring) in rings.clone().enumerate() {
            for node in ring.primaries(partition, props.n_val) {
                match route.targets.iter_mut().find(|target| target.node == *node) {
                    Some(target) => target.rings[side] = true,
                    None => route
                        .targets
                        .push(Target { rings: [side == 0, side == 1], ..Target::new(node, None) }),
                }
            }
        }
        for node in rings.flat_map(|ring| ring.fallbacks(partition, props.n_val)) {
            let is_taken =
                route.unused.contains(node) || route.targets.iter().any(|t| t.node == *node);
            if props.sloppy_quorum && !is_taken && self.lanes.node.is_storing(node) {
                route.unused.insert(0, node.clone());
            }
        }
        let is_down = |target: &&Target| !self.lanes.node.is_storing(&target.node);
        let down: Vec<_> = route.targets.iter().filter(is_down).cloned().collect();
        route.targets.sort_by_key(|target| !self.view.topology.is_filled(&target.node));
        down.iter().for_each(|target| route.replace(target));
        route
    }

    pub fn write_route(&self) -> Route {
        self.route(self.view.topology.rings())
    }

    pub fn read_route(&self) -> Route {
        let mut route = self.route(std::iter::once(self.view.ring()));
        route
            .targets
            .retain(|target| !target.is_primary() || self.view.topology.is_filled(&target.node));
        route
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_primaries() -> Route {
        let targets = ["n3", "n1", "n2"].map(|name| Target::new(&name.into(), None));
        Route { targets: targets.into(), unused: vec!["n4".into()] }
    }

    fn spares(route: &Route, own: &str, replicas: usize) -> Vec<String> {
        let (first, needed) = (route.targets.first(), Votes { replicas, primaries: 0 });
        let is_spare = |it: &&Target| route.haste(it, first, &own.into(), needed) == Haste::Spare;
        route.targets.iter().filter(is_spare).map(|it| it.node.to_string()).collect()
    }

    #[test]
    fn only_what_is_beyond_the_quorum_waits() {
        let mut route = of_primaries();
        assert_eq!(spares(&route, "n2", 2), ["n1"]);
        assert_eq!(spares(&route, "n9", 2), ["n2"]);
        assert_eq!(spares(&route, "n2", 3), [""; 0]);
        route.begin_at(&"n1".into());
        assert_eq!(spares(&route, "n1", 2), ["n3"]);
        assert_eq!(spares(&route, "n1", 1), ["n3", "n2"]);
    }

    #[test]
    fn with_a_fallback_nothing_waits_and_the_first_primary_coordinates() {
        let mut route = of_primaries();
        route.replace(&Target::new(&"n2".into(), None));
        route.begin_at(&"n1".into());
        assert_eq!((&*route.targets[0].node, spares(&route, "n1", 1)), ("n3", Vec::new()));
    }
}
