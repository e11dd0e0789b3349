//! Racing, repeated, late and oversized writes.

use ebb_tests::*;
use futures::future::join_all;
use proto::v1::{self, Props};

use crate::*;

#[tokio::test]
async fn writes_are_synced_unless_that_is_turned_off() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().bucket("", "b");
    assert_eq!(bucket.props().await.props.unwrap().sync, Some(true));
    let updated = bucket.update(Props { sync: Some(false), ..Props::default() }).await;
    assert_eq!(updated.props.unwrap().sync, Some(false));
}

#[tokio::test]
async fn at_most_one_of_racing_conditional_writes_is_acknowledged() {
    let (cluster, proxy) = with_proxy(Cluster::of(5)).await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let gateways = [0, 1, 2, 3, 4].map(|node| bucket.via(cluster.client_at(node)));
    let race = async |number: usize| {
        let (key, mut winners) = (key(number), Vec::new());
        let mut context = bytes::Bytes::new();
        for _ in 0..2 {
            let put = async |(node, gateway): (usize, &Bucket)| {
                let condition = |put: &mut PutRequest| {
                    (put.if_none_match, put.if_not_modified) =
                        (context.is_empty(), !context.is_empty());
                    put.context = context.clone();
                };
                gateway.try_put(&key, &node.to_string(), condition).await
            };
            let (won, lost): (Vec<_>, Vec<_>) = join_all(gateways.iter().enumerate().map(put))
                .await
                .into_iter()
                .partition(Result::is_ok);
            for refusal in lost.into_iter().filter_map(Result::err) {
                let says = |text| refusal.message().contains(text);
                assert!(says("nothing was written") || says("may have applied"), "{refusal:?}");
            }
            winners.push(won.len());
            context = bucket.get(&key).await.context;
        }
        winners
    };
    assert_eq!(join_all((0..40).map(race)).await.concat(), [1; 80]);

    // Two gateways that cannot reach each other each coordinate at themselves.
    for (from, to) in [(0, 1), (1, 0), (2, 3), (3, 2)] {
        proxy.set_between(from, to, LinkState::Cut);
        eventually!(!cluster.client_at(from).member(&cluster[to].name).await.up);
    }
    assert_eq!(join_all((40..120).map(race)).await.concat().into_iter().max(), Some(1));
    // Each side of a partition has enough fallbacks for a quorum.
    for (a, b) in [0, 1].into_iter().flat_map(|a| [2, 3, 4].map(|b| (a, b))) {
        proxy.set_between(a, b, LinkState::Cut);
        proxy.set_between(b, a, LinkState::Cut);
    }
    for (from, to) in [(0, 1), (1, 0), (2, 3), (3, 2)] {
        proxy.set_between(from, to, LinkState::Open);
    }
    eventually_eq!(cluster.client_at(0).ready_members().await, ["n1", "n2"]);
    eventually_eq!(cluster.client_at(2).ready_members().await, ["n3", "n4", "n5"]);
    assert_eq!(join_all((120..200).map(race)).await.concat().into_iter().max(), Some(1));
}

#[tokio::test]
async fn a_put_that_is_sent_again_makes_no_second_sibling() {
    let (cluster, proxy) = with_proxy(Cluster::of(3)).await;
    let bucket = cluster.client().create("t", Props::default()).await;
    for _ in 0..3 {
        bucket.put("k", "v").await;
    }
    assert_eq!(bucket.values("k").await, ["v"]);
    assert_eq!(bucket.inspect("k").await[0].sibling_count, 1);
    bucket.put("k", "other").await;
    assert_eq!(bucket.values("k").await, ["other", "v"]);

    // The repeat goes to a coordinator that has not heard of the first try.
    proxy.isolate(&cluster, 2).await;
    let cut_off = bucket.via(cluster.client_at(2));
    cut_off.try_put("apart", "v", |put| put.w = Some("one".to_owned())).await.unwrap();
    bucket.put("apart", "v").await;
    proxy.set(LinkState::Open);
    cluster.await_views().await;
    let got = bucket.try_get("apart", |get| get.r = Some("all".to_owned())).await.unwrap();
    assert_eq!(values(&got.siblings), ["v"]);
    bucket.put_over("apart", "next", &got.context).await;
    assert_eq!(cut_off.values("apart").await, ["next"]);
}

#[tokio::test]
async fn a_time_out_and_an_oversized_message_say_what_they_are() {
    let (cluster, proxy) = with_proxy(Cluster::of(3)).await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let errors = async |reason: &str| {
        cluster[0].metric(&format!("ebb_request_errors_total{{reason=\"{reason}\"}}")).await
    };

    let huge = bucket.put_request("k", vec![0; 65 << 20]);
    assert_eq!(reason(bucket.client.key_value().put(huge).await), "LIMIT_EXCEEDED");
    let huge = v1::GetTypeRequest { bucket_type: "t".repeat(5 << 20) };
    assert_eq!(reason(bucket.client.buckets().get_type(huge).await), "LIMIT_EXCEEDED");
    assert_eq!(errors("LIMIT_EXCEEDED").await, 2.0);

    // By hand, since a client's library would have a timer of its own.
    proxy.set(LinkState::Delayed(Duration::from_millis(200)));
    let message = prost::Message::encode_to_vec(&bucket.put_request("k", "v"));
    let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let mut curl = std::process::Command::new("curl");
    curl.args(["-si", "--noproxy", "*", "--http2-prior-knowledge", "--data-binary", "@-"]);
    curl.args(["-H", "content-type: application/grpc", "-H", "grpc-timeout: 100m"]);
    curl.arg(format!("http://{}/ebb.v1.KeyValue/Put", cluster[0].public));
    let answer = Output::of(curl, &framed).await.stdout;
    assert!(answer.contains("grpc-status: 4\r"), "{answer}");
    assert_eq!(errors("DEADLINE_EXCEEDED").await, 1.0);
    proxy.set(LinkState::Open);
    eventually_eq!(bucket.states("k").await, [v1::ReplicaState::Live; 3]);
}

#[tokio::test]
async fn a_returned_body_has_what_its_coordinator_missed() {
    let mut cluster = Cluster::of(3).without_exchanges().start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let contexts = bucket.load_with(0..30, |_, put| on_all_replicas(put)).await;
    cluster.kill(&[2]).await;
    let replace = |at: usize, put: &mut proto::v1::PutRequest| {
        (put.value, put.context) = ("new".into(), contexts[at].clone());
    };
    bucket.load_with(0..30, replace).await;
    cluster.lose_notes().await;
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client());
    for key in (0..30).map(key) {
        let put = bucket.try_put(&key, "rival", |put| put.return_body = true).await.unwrap();
        assert_eq!(values(&put.siblings), ["new", "rival"]);
    }
}

#[tokio::test]
async fn a_delete_at_one_replica_takes_a_put_that_any_gateway_has_just_coordinated() {
    let cluster = Cluster::of(3).start().await;
    let props = Props { r: Some("one".to_owned()), sync: Some(false), ..Props::default() };
    let bucket = cluster.client().create("t", props).await;
    let gateways = [0, 1, 2].map(|node| bucket.via(cluster.client_at(node)));
    for number in 0..300 {
        let (key, writer) = (key(number), &gateways[number / 30 % 3]);
        writer.put(&key, "v").await;
        // The node before the writer's is the last to be sent its copies.
        let deleter = &gateways[(number / 30 + 2) % 3];
        let request =
            v1::DeleteRequest { w: Some("one".to_owned()), ..deleter.delete_request(&key) };
        deleter.client.key_value().delete(request).await.unwrap();
    }
    eventually_eq!(bucket.keys().await, [""; 0]);
}

#[tokio::test]
async fn one_client_that_goes_from_gateway_to_gateway_makes_no_sibling() {
    let cluster = Cluster::of(3).start().await;
    let bucket =
        cluster.client().create("t", Props { sync: Some(false), ..Props::default() }).await;
    let gateways = [0, 1, 2].map(|node| bucket.via(cluster.client_at(node)));
    for number in 0..300 {
        // The node before the first gateway's is the last to be sent its copies.
        let (key, first, last) =
            (key(number), &gateways[number / 30 % 3], &gateways[(number / 30 + 2) % 3]);
        first.put(&key, if number % 2 == 0 { "sent twice" } else { "deleted" }).await;
        if number % 2 == 1 {
            first.delete(&key).await;
        }
        let context = last.put(&key, "sent twice").await;
        first.put_over(&key, "final", &context).await;
        assert_eq!(last.values(&key).await, ["final"], "{key}");
    }
}
