//! What a peer's certificate opens.

use std::collections::BTreeMap;

use ebb_tests::*;
use kv_core::cluster::job::{JobSpec, Task};
use kv_core::cluster::peer::Types;
use kv_core::cluster::peer_calls::{Call, Trees};
use kv_core::policy::catalog::Catalog;
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::records::object::Stamps;
use kv_core::replication::reap::Fence;
use kv_core::replication::replica::Replica;
use kv_core::{Address, Object, Stamp};
use proto::Wire;
use proto::internal::node_client::NodeClient;
use proto::internal::repl_client::ReplClient;
use proto::internal::repositories_client::RepositoriesClient;
use proto::internal::write::Action;
use proto::internal::{self, PeerRequest, PeerResponse, Write};
use proto::v1::DeleteMode;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

use crate::*;

const SENDS_SHARED: &str = "may_send = ['shared']";

struct Site {
    cluster: Cluster,
    authority: Authority,
    id: String,
    peers_file: tempfile::NamedTempFile,
}

impl Site {
    async fn start(name: &str) -> Self {
        let (authority, peers_file) = (Authority::named(name), tempfile::NamedTempFile::new());
        let peers_file = peers_file.unwrap();
        let builder =
            Cluster::of(1).set("security.peers_file", peers_file.path().to_str().unwrap());
        let cluster = builder.secured_by(&authority).start().await;
        Self { id: cluster.client().status().await.cluster_id, cluster, authority, peers_file }
    }

    fn entry(&self, rights: &str) -> String {
        let (id, pem) = (&self.id, self.authority.pem());
        format!("[[peers]]\ncluster_id = {id:?}\nauthority = {pem:?}\n{rights}\n")
    }

    async fn let_in(&self, peers: &[(&Self, &str)]) {
        let text = String::from_iter(peers.iter().map(|(peer, rights)| peer.entry(rights)));
        std::fs::write(&self.peers_file, text).unwrap();
        for (peer, _) in peers {
            eventually!(peer.ask(&peer.dial(self), Call::Standing, vec![]).await.is_ok());
        }
    }

    fn dial(&self, other: &Self) -> Channel {
        let (cert, key) = self.authority.issue("ebb-cluster");
        let tls = ClientTlsConfig::new()
            .domain_name("ebb-cluster")
            .ca_certificate(Certificate::from_pem(other.authority.pem()))
            .identity(Identity::from_pem(cert, key));
        kv_rpc::secure_endpoint(&other.cluster[0].cluster, tls).unwrap().connect_lazy()
    }

    async fn ask(
        &self,
        channel: &Channel,
        call: Call,
        writes: Vec<Write>,
    ) -> tonic::Result<PeerResponse> {
        let request =
            PeerRequest { from: self.id.clone(), call: call.to_wire(), writes, shared_reaps: None };
        Ok(ReplClient::new(channel.clone()).ask(request).await?.into_inner())
    }

    async fn link(&self, name: &str, to: &Self, types: &[&str]) -> tonic::Result<()> {
        self.cluster.client().try_add_peer(name, to.cluster.addresses(), types).await.map(drop)
    }
}

/// Links that carry the type `shared` from the first cluster to the second, and on to the third.
async fn chain() -> ([Site; 3], Bucket) {
    let (a, b, c) = tokio::join!(Site::start("a"), Site::start("b"), Site::start("c"));
    let entries = [
        [(&b, ""), (&c, "")],
        [(&a, SENDS_SHARED), (&c, "")],
        [(&a, SENDS_SHARED), (&b, "may_send_all = true")],
    ];
    tokio::join!(a.let_in(&entries[0]), b.let_in(&entries[1]), c.let_in(&entries[2]));
    let shared = a.cluster.client().create("shared", deleting(DeleteMode::Immediate)).await;
    shared.load(0..20).await;
    assert_eq!(reason(a.link("b", &b, &[]).await), "PERMISSION_DENIED");
    a.link("b", &b, &["shared"]).await.unwrap();
    b.link("c", &c, &["shared"]).await.unwrap();
    let at_the_end = at_peer(&shared, &c.cluster).await;
    eventually_eq!(at_the_end.readable(0..20).await, 20);
    ([a, b, c], shared)
}

/// Each call that reads keys or changes something.
fn strong_calls(bucket_type: &str) -> Vec<(Call, Vec<Write>)> {
    let (scope, address) = (Scope::new(bucket_type, None), Address::new(bucket_type, "b", "k"));
    let write = |action| vec![Write::new(address.as_ref().unwrap(), action)];
    let merge = || vec![Write::merge(address.as_ref().unwrap(), &Replica::default())];
    let erase = JobSpec::new(Task::Erase { purge: false }, Filter::over(scope.clone()), now());
    let trees = Trees::Range(scope);
    let types = Types([bucket_type.to_owned()].into());
    let theirs = Box::new(Catalog::default().bucket_type("default").unwrap().clone());
    vec![
        (Call::Deliver { digests: BTreeMap::new() }, merge()),
        (Call::Vouch, merge()),
        (
            Call::Reap { fence: Default::default(), among: Default::default() },
            write(Action::Reap(Default::default())),
        ),
        (Call::Share { name: bucket_type.to_owned(), theirs }, vec![]),
        (Call::StartJob(Box::new(JobSpec { is_part: true, ..erase })), vec![]),
        (Call::Hashes { trees: trees.clone(), branches: vec![0], segments: false }, vec![]),
        (Call::Heads { trees, segments: vec![0], from: vec![], limit: 1 }, vec![]),
        (Call::Receive { addresses: vec![], types }, vec![]),
    ]
}

#[tokio::test]
async fn a_peer_can_do_nothing_beyond_its_links() {
    let ([a, b, c], shared) = chain().await;
    let own = b.cluster.client().create("own", Props::default()).await;
    own.put("k", "v").await;
    let job = own.client.await_done(&own.sibling("other").erase(|_, _| {}).await).await;
    let (a_to_b, c_to_b, b_to_c) = (a.dial(&b), c.dial(&b), b.dial(&c));

    let head = || kv_core::records::encoding::encode(&Object::default()).into();
    let write = |of, action| vec![Write::new(&Address::new(of, "b", "k").unwrap(), action)];
    let shared_type = || Filter::over(Scope::new("shared", None));
    let backup = JobSpec::new(Task::Backup, shared_type(), now());
    let cached = Call::Heads { trees: Trees::Cached, segments: vec![0], from: vec![], limit: 1 };
    let others = vec![
        (Call::Count(Filter::over(Scope::new("own", None)).into()), vec![]),
        (Call::Vouch, write("own", Action::Check(head()))),
        (Call::Deliver { digests: BTreeMap::new() }, write("shared", Action::Delete(head()))),
        (Call::StartJob(Box::new(JobSpec { is_part: true, ..backup })), vec![]),
        (Call::Job(job.job_id.parse().unwrap()), vec![]),
        (cached, vec![]),
    ];
    let mut unlinked = strong_calls("default");
    unlinked.retain(|(call, _)| !matches!(call, Call::Receive { .. }));
    for (caller, channel, calls) in [
        (&a, &a_to_b, [strong_calls("own"), others].concat()),
        // Against the link.
        (&c, &c_to_b, strong_calls("shared")),
        // In another's name.
        (&a, &c_to_b, [strong_calls("shared"), vec![(Call::Standing, vec![])]].concat()),
        // Granted, but on no link.
        (&b, &b_to_c, unlinked),
    ] {
        for (call, writes) in calls {
            let answer = caller.ask(channel, call.clone(), writes).await;
            assert_eq!(reason(answer), "PERMISSION_DENIED", "{call:?}");
        }
    }
    let ahead = now().plus(Duration::from_secs(3600));
    let copy = Replica::unproven(Object { stamps: Stamps::at(ahead), ..Object::default() });
    let fence = Fence { clock: ahead, settled: Stamp::MIN };
    let erase = JobSpec::new(Task::Erase { purge: false }, shared_type(), ahead);
    for (call, writes) in [
        (Call::Vouch, vec![Write::merge(&Address::new("shared", "b", "k").unwrap(), &copy)]),
        (
            Call::CommitFence { topology: 0, fence, answers: vec![], among: Default::default() },
            vec![],
        ),
        (Call::StartJob(Box::new(JobSpec { is_part: true, ..erase })), vec![]),
    ] {
        assert_eq!(reason(a.ask(&a_to_b, call, writes).await), "CLOCK_SKEW");
    }
    let seen = Catalog::from_wire(a.ask(&a_to_b, Call::Catalog, vec![]).await.unwrap()).unwrap();
    assert_eq!(Vec::from_iter(seen.types.keys()), ["shared"]);
    for refusal in [
        reason(NodeClient::new(a_to_b.clone()).ping(internal::Greeting::default()).await),
        reason(
            RepositoriesClient::new(a_to_b.clone()).run(internal::ErrandRequest::default()).await,
        ),
        reason(ReplClient::new(a_to_b.clone()).relay(internal::RelayRequest::default()).await),
        reason(c.link("b", &b, &["shared"]).await),
    ] {
        assert_eq!(refusal, "PERMISSION_DENIED");
    }
    assert_eq!((own.values("k").await.len(), shared.readable(0..20).await), (1, 20));

    std::fs::write(&b.peers_file, c.entry("")).unwrap();
    eventually!(a.ask(&a_to_b, Call::Standing, vec![]).await.is_err());
}

#[tokio::test]
async fn all_that_links_carry_works_between_authorities() {
    let ([a, b, c], shared) = chain().await;
    let at_the_end = shared.via(c.cluster.client());
    shared.hold("case", |filter| filter.key_prefix = Some(key(0))).await;
    shared.delete(&key(1)).await;
    shared.client.await_done(&shared.erase(|erase, _| erase.purge = true).await).await;
    assert_eq!(at_the_end.keys().await, [key(0)]);
    eventually_eq!(at_the_end.agreeing(1..20, proto::v1::ReplicaState::Absent).await, 19);
    assert_eq!(a.cluster.client().full_sync("b").await, (0, 0));

    // No link of the source's own leads there, so no link's report would show it.
    std::fs::write(&c.peers_file, b.entry(SENDS_SHARED)).unwrap();
    eventually!(shared.client.is_blocked_by("n1", "c refuses its calls").await);
}

#[tokio::test]
async fn a_file_that_would_not_mean_what_it_says_is_refused() {
    let (site, other) = tokio::join!(Site::start("site"), Site::start("other"));
    for (text, problem) in [
        (site.entry(""), "would make it a member"),
        (other.entry("").repeat(2), "peer 2 repeats"),
        (other.entry("may_send = ['t']\nmay_send_all = true"), "has both"),
        (other.entry("types = ['t']"), "line 4"),
        ("[[peers]]\ncluster_id = 'x'\nauthority = 'ca.crt'".to_owned(), "not a PEM certificate"),
    ] {
        std::fs::write(&site.peers_file, text).unwrap();
        eventually!(site.cluster.client().is_blocked_by("n1", problem).await);
    }
}
