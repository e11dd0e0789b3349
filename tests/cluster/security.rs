//! TLS, tokens and overload.

use std::collections::BTreeSet;
use std::process::Command;

use bytes::{Buf, BufMut, Bytes};
use ebb_tests::*;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor, Value};
use proto::internal::node_client::NodeClient;
use proto::v1::{self, Props};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};
use tonic::{Code, Status};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

/// Sends and receives messages as they are encoded.
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, into: &mut EncodeBuf) -> Result<(), Status> {
        into.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}

/// The code of a call or, for a batch, of its results.
async fn call(client: &Client, path: &str, request: Vec<u8>) -> Code {
    let mut grpc = tonic::client::Grpc::new(client.0.channel());
    grpc.ready().await.unwrap();
    let first = async {
        let response =
            grpc.server_streaming(tonic::Request::new(request), path.parse().unwrap(), Raw).await?;
        response.into_inner().message().await
    };
    match first.await {
        Ok(Some(reply)) if String::from_utf8_lossy(&reply).contains("PERMISSION_DENIED") => {
            Code::PermissionDenied
        }
        Ok(_) => Code::Ok,
        Err(status) => status.code(),
    }
}

/// Every method of every service that reflection lists, except gRPC's own.
async fn public_methods(client: &Client) -> Vec<MethodDescriptor> {
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request =
        tonic_reflection::pb::v1::ServerReflectionRequest { message_request, ..Default::default() };
    let mut reflection = ServerReflectionClient::new(client.0.channel());
    let mut replies = reflection
        .server_reflection_info(futures::stream::iter([request]))
        .await
        .unwrap()
        .into_inner();
    let Some(MessageResponse::ListServicesResponse(list)) =
        replies.message().await.unwrap().unwrap().message_response
    else {
        panic!("reflection listed no services");
    };
    let pool = DescriptorPool::decode(proto::PUBLIC_DESCRIPTOR).unwrap();
    let own = list.service.iter().filter(|service| !service.name.starts_with("grpc."));
    own.flat_map(|service| {
        Vec::from_iter(pool.get_service_by_name(&service.name).unwrap().methods())
    })
    .collect()
}

/// A request that names this type and job wherever it can.
fn request(
    descriptor: prost_reflect::MessageDescriptor,
    bucket_type: &str,
    job_id: &str,
) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        let nested = || {
            Value::Message(request(field.kind().as_message().unwrap().clone(), bucket_type, job_id))
        };
        let value = match field.name() {
            "bucket_type" => Value::String(bucket_type.to_owned()),
            "name"
                if descriptor.name() == "ReleaseHoldRequest"
                    || descriptor.name().ends_with("FeedRequest") =>
            {
                Value::String(bucket_type.into())
            }
            "bucket" | "key" => Value::String("x".to_owned()),
            "job_id" => Value::String(job_id.to_owned()),
            "filter" => nested(),
            "requests" => Value::List(vec![nested()]),
            _ => continue,
        };
        message.set_field(&field, value);
    }
    message
}

#[tokio::test]
async fn every_rpc_needs_a_token_with_its_role_and_type() {
    const READS: &str = "Get BatchGet GetTime Query GetType GetBucket ListTypes ObjectStats FindKeys FindTombs FetchClocksRange \
        MergeTreeRange MergeRootNval MergeBranchNval FetchClocksNval ListBuckets GetJob WaitJob ListJobs ListSweeps \
        GetReceipt GetSigningKey GetStatus InspectKey SafeToStop ListPeers ListEvents ListHolds \
        ListBackups ListFeeds ReadFeed";
    const WRITES: &str = "Put BatchPut Touch Delete BatchDelete AckFeed";
    let cluster =
        Cluster::of(1).secured_by(&Authority::named("ca")).set("log.level", "trace").start().await;
    let (node, mut jobs) = (&cluster[0], Vec::new());
    for name in ["own", "other"] {
        let bucket = cluster.client().create(name, Props::default()).await;
        let job = bucket.client.await_done(&bucket.erase(|_, _| {}).await).await;
        assert_eq!(job.started_by, "operator");
        jobs.push(job.job_id);
        bucket.hold(name, |_| {}).await;
    }
    let methods = public_methods(&node.client_with(None)).await;
    assert!(methods.len() > 40);
    let is_for_admins = |name: &&str| !format!(" {READS} {WRITES} ").contains(&format!(" {name} "));
    let administrative = methods.iter().map(MethodDescriptor::name).filter(is_for_admins);
    let administrative = BTreeSet::from_iter(administrative.map(str::to_owned));
    for method in methods {
        let (name, path) =
            (method.name(), format!("/{}/{}", method.parent_service().full_name(), method.name()));
        let [own, other] = [("own", &jobs[0]), ("other", &jobs[1])]
            .map(|(of, job)| request(method.input(), of, job));
        let code = async |token, request: &DynamicMessage| {
            if name == "ReleaseHold" {
                cluster.client().bucket("own", "b").try_hold("own", |_, _| {}).await.unwrap();
            }
            if name.ends_with("Feed") {
                for of in ["own", "other"] {
                    cluster.client().bucket(of, "x").try_feed(of, |_| {}).await.unwrap();
                }
            }
            call(&node.client_with(token), &path, request.encode_to_vec()).await
        };
        for token in [None, Some("wrong-token-0123456789")] {
            assert_eq!(code(token, &own).await, Code::Unauthenticated, "{name}");
        }
        let is_in = |list: &str| list.split_whitespace().any(|listed| listed == name);
        // A listing is filtered, and the time and the public key are for all. Any other
        // call that names no type is about the whole cluster.
        let is_listing =
            is_in("ListTypes ListJobs ListSweeps ListHolds ListFeeds GetSigningKey GetTime");
        for (token, request, is_allowed) in [
            (READER, &own, is_in(READS)),
            (WRITER, &own, is_in(READS) || is_in(WRITES)),
            (ADMIN, &own, true),
            (TENANT, &own, (own != other && !is_in("ListEvents Restore")) || is_listing),
            (TENANT, &other, is_listing),
        ] {
            let code = code(Some(token), request).await;
            assert!(
                code != Code::Unauthenticated && (code != Code::PermissionDenied) == is_allowed,
                "{name} with {token}: {code:?}"
            );
        }
    }
    let denied = async || {
        let events = cluster.client().trail().await.unwrap().into_iter();
        BTreeSet::from_iter(events.filter(|it| it.outcome == "denied").map(|it| it.call))
    };
    eventually_eq!(denied().await, administrative);
    let tenant = node.client_with(Some(TENANT));
    let types = tenant
        .buckets()
        .list_types(v1::ListTypesRequest::default())
        .await
        .unwrap()
        .into_inner()
        .types;
    let jobs =
        tenant.jobs().list_jobs(v1::ListJobsRequest::default()).await.unwrap().into_inner().jobs;
    assert!(
        types.len() == 1
            && !jobs.is_empty()
            && jobs.iter().all(|job| job.filter.as_ref().unwrap().bucket_type == "own")
    );
    assert_eq!(
        call(&cluster.client(), "/ebb.internal.v2.Vnode/Read", Vec::new()).await,
        Code::Unimplemented
    );
    assert!(!node.log().contains("-token-") && !node.log().contains("PRIVATE KEY"));
}

#[tokio::test]
async fn members_and_peers_need_a_certificate_from_the_authority() {
    let (ours, foreign) = (Authority::named("ours"), Authority::named("foreign"));
    let start = |nodes, authority| Cluster::of(nodes).secured_by(authority).start();
    let (x, y, stranger) = tokio::join!(start(2, &ours), start(1, &ours), start(1, &foreign));
    let ping = async |issuer: Option<&Authority>| {
        let tls = ClientTlsConfig::new()
            .domain_name("ebb-cluster")
            .ca_certificate(Certificate::from_pem(ours.pem()));
        let identity = issuer
            .map(|issuer| issuer.issue("ebb-cluster"))
            .map(|(cert, key)| Identity::from_pem(cert, key));
        let endpoint = kv_rpc::secure_endpoint(
            &x[0].cluster,
            identity.into_iter().fold(tls, ClientTlsConfig::identity),
        );
        reason(
            NodeClient::new(endpoint.unwrap().connect_lazy())
                .ping(proto::internal::Greeting::default())
                .await,
        )
    };
    // The service itself complains of the empty ping.
    assert_eq!(ping(Some(&ours)).await, "CORRUPT");
    for issuer in [None, Some(&foreign)] {
        assert!(matches!(ping(issuer).await, "NO_ANSWER" | "UNREACHABLE"));
    }
    let plain = NodeClient::new(Client::new(&x[0].cluster).0.channel())
        .ping(proto::internal::Greeting::default())
        .await;
    assert!(matches!(reason(plain), "NO_ANSWER" | "UNREACHABLE"));
    assert_eq!(
        reason(stranger.client().try_add_peer("x", x.addresses(), &[]).await),
        "PEER_UNREACHABLE"
    );

    x.client().add_peer("y", y.addresses()).await;
    x.client().bucket("", "b").put("k", "v").await;
    eventually_eq!(y.client().bucket("", "b").values("k").await, ["v"]);
}

#[tokio::test]
async fn certificates_and_tokens_are_reloaded_while_the_nodes_run() {
    let mut cluster = Cluster::of(2).secured_by(&Authority::named("first")).start().await;
    let (tokens, old_client) = (cluster.dir().join("security.tokens_file"), cluster.client());
    // It connects now, and keeps its connection.
    assert_eq!(old_client.ready_members().await.len(), 2);
    Authority::named("second").issue_into(cluster.dir());
    // A member that restarts knows only the new authority.
    cluster[1].kill();
    cluster[1].spawn();
    eventually!(cluster[0].http_get("/readyz").await.is_some() && cluster[1].is_ready().await);
    cluster.await_views().await;
    cluster.client().bucket("", "b").try_put("k", "v", crate::on_all_replicas).await.unwrap();

    std::fs::write(&tokens, format!("[[tokens]]\nname = \"a\"\nrole = \"{WRITER}\"\n")).unwrap();
    eventually!(old_client.is_blocked_by("n1", "line 3").await);
    std::fs::write(
        &tokens,
        "[[tokens]]\nname = \"new\"\ntoken = \"new-token-0123456789\"\nrole = \"reader\"\n",
    )
    .unwrap();
    eventually!(
        old_client
            .cluster()
            .get_status(v1::GetStatusRequest {})
            .await
            .is_err_and(|status| status.code() == Code::Unauthenticated)
    );
    eventually!(
        cluster[0].client_with(Some("new-token-0123456789")).status().await.blockers.is_empty()
    );
    assert!(!cluster[0].log().contains("-token-"));
}

#[tokio::test]
async fn grpcurl_and_ebb_work_over_tls() {
    let cluster = Cluster::of(1).secured_by(&Authority::named("ca")).start().await;
    let (authority, token) = (cluster[0].authority().unwrap(), cluster.dir().join("token"));
    std::fs::write(&token, format!("{WRITER}\n")).unwrap();
    cluster.ebb("get b k").await.fails(4, "--ca-cert");
    cluster.ebb(&format!("--ca-cert {authority} get b k")).await.fails(6, "--token-file");
    let ebb = async |command| {
        cluster.ebb(&format!("--ca-cert {authority} --token-file token {command}")).await
    };
    ebb("put b k hello").await.ok();
    ebb("bucket drop b --yes").await.fails(6, "needs admin");

    let mut grpcurl = tool("grpcurl");
    grpcurl.env("EBB_TOKEN", READER).args([
        "-cacert",
        authority,
        "-expand-headers",
        "-H",
        "authorization: Bearer ${EBB_TOKEN}",
    ]);
    grpcurl.args([
        "-d",
        r#"{"bucket": "b", "key": "k"}"#,
        &cluster[0].public,
        "ebb.v1.KeyValue/Get",
    ]);
    assert_eq!(Output::of(grpcurl, b"").await.json()["siblings"][0]["value"], "aGVsbG8=");
}

#[tokio::test]
async fn an_open_port_is_refused_without_tls_and_tokens() {
    let cluster = Cluster::of(1).secured_by(&Authority::named("ca")).stopped();
    let serve = async |variable: &str, without: &[&str], flags: &[&str]| {
        let mut serve = Command::new(binary());
        serve.args(["serve", "--stop-with-stdin", "--data-dir"]).arg(&cluster[0].dir).args(flags);
        for port in ["LISTEN", "CLUSTER_LISTEN", "HTTP_LISTEN"] {
            // An address for documentation, which no machine has, so nothing is ever exposed.
            serve.env(
                format!("EBB_NODE__{port}"),
                if port == variable { "192.0.2.1:7700".to_owned() } else { free_address() },
            );
        }
        let secrets = cluster[0]
            .settings
            .iter()
            .filter(|(key, _)| key.starts_with("tls") || key.starts_with("security"));
        for (key, path) in
            secrets.filter(|(key, _)| !without.iter().any(|prefix| key.starts_with(prefix)))
        {
            serve.env(format!("EBB_{}", key.replace('.', "__").to_uppercase()), path);
        }
        Output::of(serve, b"").await
    };
    serve("LISTEN", &["security"], &[]).await.fails(2, "security.tokens_file");
    serve("LISTEN", &["tls.cert", "tls.key"], &[]).await.fails(2, "tls.cert");
    serve("HTTP_LISTEN", &["tls", "security"], &[]).await.fails(2, "--insecure");
    serve("CLUSTER_LISTEN", &["tls.cluster"], &[]).await.fails(2, "tls.cluster_ca");
    serve("", &["tls.key"], &[]).await.fails(2, "set together");
    serve("LISTEN", &["tls", "security"], &["--insecure"]).await.fails(1, "cannot listen");
    serve("LISTEN", &[], &[]).await.fails(1, "cannot listen");
    assert!(!cluster[0].dir.exists());
}

#[tokio::test]
async fn past_its_bounds_a_gateway_refuses_at_once_and_recovers() {
    let cluster = Cluster::of(2)
        .set("gateway.max_calls", "4")
        .set("gateway.max_request_memory", "1MiB")
        .start()
        .await;
    let bucket = cluster.client().bucket("", "b");
    let large = bucket.client.key_value().put(bucket.put_request("k", vec![0; 2 << 20])).await;
    assert_eq!(reason(large), "LIMIT_EXCEEDED");

    // With the other replica stopped, the calls that get in stay in.
    cluster[1].pause();
    let mut puts = futures::stream::FuturesUnordered::from_iter(
        (0..20).map(async |number| bucket.try_put(&key(number), "v", |_| {}).await),
    );
    for _ in 0..16 {
        let refusal = futures::StreamExt::next(&mut puts).await.unwrap().unwrap_err();
        assert_eq!(
            (refusal.code(), reason::<()>(Err(refusal))),
            (Code::ResourceExhausted, "OVERLOADED")
        );
    }
    assert_eq!(bucket.client.status().await.members.len(), 2);
    cluster[1].resume();
    drop(puts);
    eventually!(
        bucket.client.key_value().put(bucket.put_request("k", vec![0; 900 << 10])).await.is_ok()
    );
}

#[tokio::test]
async fn callers_that_wait_for_a_job_leave_room_to_cancel_it() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().bucket("", "b");
    cluster.kill(&[2]).await;
    let job_id = bucket.erase(|_, _| {}).await;
    // A connection carries only so many calls at once.
    let clients = Vec::from_iter((0..16).map(|_| cluster.client()));
    let wait = async |client: &Client| {
        client.jobs().wait_job(v1::WaitJobRequest { job_id: job_id.clone(), timeout: None }).await
    };
    let mut waits =
        futures::stream::FuturesUnordered::from_iter(clients.iter().cycle().take(1025).map(wait));
    assert_eq!(reason(futures::StreamExt::next(&mut waits).await.unwrap()), "OVERLOADED");
    let cancel = v1::CancelJobRequest { job_id: job_id.clone() };
    let cancelled = bucket.client.jobs().cancel_job(cancel).await.unwrap();
    assert_eq!(cancelled.get_ref().state(), v1::JobState::Cancelled);
}
