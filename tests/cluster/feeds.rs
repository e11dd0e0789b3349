//! A feed has one event for each version that goes, and none for one that may come back.

use ebb_tests::*;
use proto::v1::EventCause::{self, Deleted, Dropped, Erased, Expired, Replaced};
use proto::v1::{self, Props};

use crate::*;

pub async fn store(bucket: &Bucket, key: &str, path: &str, edit: impl FnOnce(&mut v1::PutRequest)) {
    let metadata = [("path", path), ("private", "no feed asks for this")];
    let put = bucket.try_put(key, "value", |put| {
        put.metadata = metadata.map(|(name, text)| (name.to_owned(), text.to_owned())).into();
        edit(put);
    });
    put.await.unwrap();
}

pub fn told(events: &[v1::FeedEvent]) -> Vec<(&str, EventCause)> {
    let mut told = Vec::from_iter(events.iter().map(|it| (&*it.metadata["path"], it.cause())));
    told.sort();
    told
}

/// The events up to that of a value which expires from now, and so all that were due before.
pub async fn so_far(reader: &mut Reader, bucket: &Bucket) -> Vec<v1::FeedEvent> {
    let last = format!("last {}", now().0);
    store(bucket, &last, "", |put| put.ttl = seconds(2)).await;
    let mut events = reader.until(|events| events.iter().any(|event| event.key == last)).await;
    events.retain(|event| !event.key.starts_with("last "));
    events
}

#[tokio::test]
async fn each_way_of_going_makes_one_event_that_names_its_cause() {
    let cluster = Cluster::of(3).secured_by(&Authority::named("ca")).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let [swept, backend, dropped] =
        ["swept", "backend", "dropped"].map(|name| bucket.sibling(name));
    store(&dropped, "k", "from before the feed", |_| {}).await;
    tokio::join!(swept.update(Ttl::Sweeper.of(2)), backend.update(Ttl::Backend.of(2)));
    bucket.sibling("").feed("all").await;
    let mut narrow = backend.feed("narrow").await;

    let writer = bucket.via(cluster[1].client_with(Some(WRITER)));
    for key in ["deleted", "replaced", "erased", "again", "again", "stays"] {
        store(&writer, key, key, |_| {}).await;
    }
    writer.delete("never written").await;
    writer.delete("deleted").await;
    store(&writer, "deleted", "created again", |_| {}).await;
    writer.replace("replaced", "new").await;
    store(&writer, "own", "own", |put| put.ttl = seconds(1)).await;
    tokio::join!(store(&swept, "k", "swept", |_| {}), store(&backend, "k", "backend", |_| {}));
    let erase = bucket.erase(|_, filter| filter.key_prefix = Some("erased".into())).await;
    let drop = dropped.drop_with(|_| {}).await.job_id;
    bucket.client.await_done(&erase).await;

    let mut reader = cluster[2].client_with(Some(READER)).reader("all");
    let events = so_far(&mut reader, &bucket).await;
    let expected = [
        ("backend", Expired),
        ("deleted", Deleted),
        ("erased", Erased),
        ("from before the feed", Dropped),
        ("own", Expired),
        ("replaced", Replaced),
        ("swept", Expired),
    ];
    assert_eq!(told(&events), expected);
    for event in &events {
        let expected = match event.cause() {
            Deleted | Replaced => ("", "app"),
            Erased => (&*erase, "operator"),
            Dropped => (&*drop, "operator"),
            _ => ("", ""),
        };
        assert_eq!(((&*event.job_id, &*event.actor), event.metadata.len()), (expected, 1));
    }
    let of_backend = Vec::from_iter(events.into_iter().filter(|event| event.bucket == "backend"));
    assert_eq!(narrow.take(1).await, of_backend);
    let types = bucket.client.buckets().list_types(v1::ListTypesRequest::default()).await;
    assert_eq!(types.unwrap().get_ref().types.len(), 2, "the pages' type is hidden");
}

#[tokio::test]
async fn what_is_touched_held_or_kept_for_an_undo_is_reported_only_when_it_goes() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let [held, undone, finalized, shortened] =
        ["held", "undone", "final", "short"].map(|it| bucket.sibling(it));
    let mut reader = bucket.sibling("").feed("f").await;
    held.hold("case", |_| {}).await;
    store(&held, "k", "held", |put| put.ttl = seconds(1)).await;
    for kept in [&undone, &finalized, &shortened] {
        store(kept, "k", &kept.name, |put| aged(put, 2 * HOUR)).await;
    }
    store(&undone, "imported", "again", |_| {}).await;
    let undoable =
        async |bucket: &Bucket| bucket.drop_with(|drop| drop.no_undo = false).await.job_id;
    let shorten = shortened.try_update(Ttl::Backend.of(HOUR), |update| {
        (update.no_undo, update.allow_short_ttl, update.confirm_expiry) = (false, true, Some(1))
    });
    let (to_undo, to_finalize, shorten) =
        tokio::join!(undoable(&undone), undoable(&finalized), shorten);
    store(&bucket, "touched", "touched", |put| put.ttl = seconds(8)).await;
    let first_deadline = now().plus(Duration::from_secs(8));
    let keep_alive = async {
        loop {
            assert!(bucket.touch("touched").await.found);
            until(now().plus(Duration::from_millis(200))).await;
        }
    };
    let quiet = async {
        until(first_deadline).await;
        so_far(&mut reader, &bucket).await
    };
    tokio::select! { () = keep_alive => {}, events = quiet => assert_eq!(told(&events), []) }

    store(&undone, "imported", "again", |put| aged(put, HOUR)).await;
    let client = &bucket.client;
    client.try_undo(&to_undo).await.unwrap();
    client.try_finalize(&to_finalize).await.unwrap();
    client.try_finalize(&shorten.unwrap().job_id).await.unwrap();
    client.release("case").await;
    let events = [reader.take(4).await, so_far(&mut reader, &bucket).await].concat();
    assert_eq!(
        told(&events),
        [("final", Dropped), ("held", Expired), ("short", Expired), ("touched", Expired)]
    );
    assert!(undone.get("k").await.found);
}

#[tokio::test]
async fn a_reader_goes_on_from_its_acknowledgement_and_is_told_what_it_has_missed() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let mut reader = bucket.feed("f").await;
    let brief = |feed: &mut v1::CreateFeedRequest| feed.retention = seconds(2);
    eventually!(bucket.try_feed("brief", brief).await.unwrap().started);
    assert_eq!(reason(bucket.try_feed("f", brief).await), "FEED_EXISTS");
    assert_eq!(
        reason(cluster.client().bucket("none", "b").try_feed("g", brief).await),
        "UNKNOWN_TYPE"
    );
    assert_eq!(reason(bucket.client.reader("g").try_read(0).await), "UNKNOWN_FEED");

    bucket.load(0..5000).await;
    bucket.delete_all(0..4000).await;
    assert_eq!(reader.take(4000).await.len(), 4000);
    reader.try_ack().await.unwrap();
    bucket.delete_all(4000..5000).await;
    let rest = reader.take(1000).await;
    assert_eq!(cluster.client_at(1).reader("f").take(1000).await, rest);
    let waiting = async || {
        Vec::from_iter(bucket.client.status().await.feeds.iter().map(|it| it.waiting_events))
    };
    eventually_eq!(waiting().await, [0, 1000]);
    eventually!(cluster[2].metric("ebb_feed_lag_seconds").await > 0.0);
    assert_eq!(cluster.ebb("feed read f").await.ok().lines().count(), 1000);
    cluster.ebb("feed delete f").await.fails(5, "1000 unacknowledged events");
    assert_eq!(cluster.ebb("feed read f --ack").await.ok().lines().count(), 1000);
    assert_eq!(cluster.ebb("feed read f").await.ok(), "");

    let gap =
        async || bucket.client.reader("brief").try_read(0).await.unwrap().gap.unwrap_or_default();
    eventually_eq!(gap().await.events, Some(5000));
    assert!(gap().await.reason.contains("retention"));
    reader.0.name = "brief".to_owned();
    assert_eq!(reason(reader.try_ack().await), "INVALID_ARGUMENT");
    cluster.ebb("feed delete f").await.ok();
    assert_eq!(so_far(&mut bucket.feed("f").await, &bucket).await, []);
}

#[tokio::test]
async fn a_purge_waits_for_the_reader_and_then_leaves_nothing_in_the_feed() {
    let cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let (mut reader, [key, old, new]) = (bucket.feed("f").await, [1, 2, 3].map(tag));
    bucket.feed("deleted").await;
    store(&bucket, &key, &old, |_| {}).await;
    bucket.delete(&key).await;
    store(&bucket, &key, &new, |put| put.ttl = seconds(HOUR)).await;
    cluster.ebb("feed delete deleted --yes").await.ok();
    let purge = bucket
        .erase(|erase, filter| (erase.purge, filter.key_prefix) = (true, Some(key.clone())))
        .await;
    bucket.client.await_blocked(&purge, "feed f").await;
    let mut expected = [(&*old, Deleted), (&*new, Erased)];
    expected.sort();
    assert_eq!(told(&reader.take(2).await), expected);
    reader.try_ack().await.unwrap();
    bucket.client.await_done(&purge).await;
    assert_eq!([&key, &old, &new].map(|name| traces(&cluster.nodes, name)), [NO_FILE; 3]);
    let receipt = cluster.ebb(&format!("job receipt {purge}")).await.json();
    assert_eq!(receipt["receipt"]["holders"][0]["name"], "feed f");
}
