//! A type that holds nothing can be deleted, and its name used again.

use ebb_tests::*;
use proto::v1::{self, DeleteMode, Props};

use crate::*;

async fn try_delete(client: &Client, name: &str) -> Result<(), tonic::Status> {
    client.buckets().delete_type(v1::DeleteTypeRequest { bucket_type: name.into() }).await.map(drop)
}

#[tokio::test]
async fn only_an_empty_type_goes_and_nothing_of_it_shows_in_a_new_one() {
    let cluster = Cluster::of(3).start().await;
    let props = Props { delete_mode: Some(DeleteMode::Keep.into()), ..Ttl::Sweeper.of(DAY) };
    let (client, bucket) = (cluster.client(), cluster.client().create("t", props).await);
    bucket.load(0..10).await;
    assert_eq!(reason(try_delete(&client, "t").await), "TYPE_NOT_EMPTY");
    let job = bucket.drop_with(|drop| drop.no_undo = false).await.job_id;
    cluster.ebb("type delete t").await.fails(5, "finalize");
    client.try_finalize(&job).await.unwrap();
    bucket.hold("case", |_| {}).await;
    assert_eq!(reason(try_delete(&client, "t").await), "HELD");
    client.release("case").await;
    bucket.put(&tag(1), "v").await;
    bucket.delete(&tag(1)).await;
    bucket.try_put("expired", &tag(2), |put| aged(put, DAY - 1)).await.unwrap();
    eventually!(!bucket.get("expired").await.found);

    assert_eq!(cluster.ebb("type delete t").await.ok(), "Deleted the type t.\n");
    assert_eq!(reason(try_delete(&client, "default").await), "INVALID_ARGUMENT");
    for command in [
        "type delete t",
        "type get t",
        "type update t --w 1",
        "put t/b k v",
        "query t/b $key",
        "bucket list t",
        "bucket stats t/b",
        "fold keys t/b",
        "fold erase t/b --count",
        "hold place h t/b",
    ] {
        cluster.ebb(command).await.fails(3, "there is no bucket type");
    }
    assert_eq!(cluster.ebb("type list").await.ok().lines().count(), 2);

    let new = client.create("t", Props { n_val: Some(2), ..Props::default() }).await;
    new.load(5..20).await;
    assert_eq!((new.census().await, new.readable(0..5).await), ([15, 0, 0], 0));
    assert!(!new.get("expired").await.found && new.get(&tag(1)).await.context.is_empty());
    eventually!(client.root(3).await.is_ok_and(|root| root.iter().all(|hash| *hash == 0)));
    eventually_eq!(traces(&cluster.nodes, &tag(2)), NO_FILE);
}

#[tokio::test]
async fn it_goes_in_linked_clusters_unless_one_holds_something() {
    let (x, y) = pair(Cluster::of(1), Cluster::of(1)).await;
    let here = x.client().create("t", Props::default()).await;
    let there = at_peer(&here, &y).await;
    y.client().pause_peer("x", true).await;
    there.put("k", "v").await;
    x.ebb("type delete t").await.fails(5, "holds objects at y");
    y.client().pause_peer("x", false).await;
    there.delete("k").await;
    eventually!(try_delete(&here.client, "t").await.is_ok());
    eventually!(there.try_get("k", |_| {}).await.is_err());

    eventually!(y.client().try_create("t", Ttl::Backend.of(DAY)).await.is_ok());
    there.put("k", "new").await;
    eventually!(here.try_get("k", |_| {}).await.is_ok_and(|got| values(&got.siblings) == ["new"]));

    let stranger = Cluster::of(1).start().await;
    stranger.client().create("t", Ttl::Backend.of(DAY)).await;
    let link = x.client().try_add_peer("z", stranger.addresses(), &[]).await;
    assert!(link.unwrap_err().message().contains("has been deleted in one"));
}
