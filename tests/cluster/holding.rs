//! What is under a hold stays, and goes on its release if it is overdue.

use ebb_tests::*;
use proto::v1::{self, ChangeMethod, HoldState, Props, ReplicaState};

use crate::*;

fn of_customer(name: &str) -> impl Fn(&mut v1::Filter) {
    move |filter| filter.index = Some(having("customer", text(name)))
}

fn prefixed(prefix: &str) -> impl Fn(&mut v1::Filter) {
    move |filter| filter.key_prefix = Some(prefix.to_owned())
}

async fn store(bucket: &Bucket, key: &str, value: &str, customer: &str) {
    let indexes = vec![entry("customer", text(customer))];
    bucket
        .try_put(key, value, |put| (put.indexes, put.w) = (indexes, Some("all".into())))
        .await
        .unwrap();
}

async fn try_delete(
    bucket: &Bucket,
    key: &str,
    context: bytes::Bytes,
) -> Result<(), tonic::Status> {
    let request = v1::DeleteRequest { context, ..bucket.delete_request(key) };
    bucket.client.key_value().delete(request).await.map(drop)
}

async fn holds_on(bucket: &Bucket, key: &str) -> Vec<String> {
    bucket.get(key).await.siblings.into_iter().flat_map(|sibling| sibling.holds).collect()
}

#[tokio::test]
async fn what_is_held_outlives_either_ttl_and_its_own_and_expires_on_its_last_release() {
    let cluster = Cluster::of(3).start().await;
    for_both_ttls(async |ttl| {
        let bucket = cluster.client().create(&ttl.name(), ttl.of(30 * DAY)).await;
        let (case, other, secret) = (ttl.name(), ttl.name() + " too", tag(ttl as usize));
        let tagged = |at, put: &mut v1::PutRequest| {
            put.indexes = vec![entry("customer", text(if at < 10 { "c1" } else { "c2" }))];
            put.value = secret.clone().into();
            aged(put, 10 * DAY);
        };
        bucket.load_with(0..100, tagged).await;
        let short = |put: &mut v1::PutRequest| {
            (put.indexes, put.ttl) = (vec![entry("customer", text("c1"))], seconds(1));
        };
        bucket.try_put("dead before", "v", short).await.unwrap();
        until(now().plus(std::time::Duration::from_secs(2))).await;
        assert_eq!(bucket.sibling("").hold(&case, of_customer("c1")).await.held, 10);
        bucket.hold(&other, |filter| filter.end_key = Some(key(1))).await;
        bucket.try_put("own", "v", short).await.unwrap();

        let preview =
            bucket.try_update(ttl.of(2 * DAY), |it| it.validate_only = true).await.unwrap();
        assert_eq!((preview.would_expire, preview.held), (90, 10));
        assert_eq!(
            bucket.client.await_done(&bucket.update(ttl.of(2 * DAY)).await.job_id).await.held,
            10
        );
        eventually_eq!(bucket.agreeing(10..100, ReplicaState::Absent).await, 90);
        scrub(&bucket).await;
        assert_eq!(bucket.agreeing(0..10, ReplicaState::Live).await, 10);
        assert_eq!(bucket.query("customer", |query| query.equals = text("c1")).await.len(), 11);
        assert_eq!(bucket.census().await[0], 11);
        assert_eq!(holds_on(&bucket, &key(0)).await, [case.clone(), other.clone()]);
        assert!(bucket.get("own").await.found && !bucket.get("dead before").await.found);

        assert_eq!(bucket.client.try_release(&case, true).await.unwrap().would_expire, 9);
        assert_eq!(bucket.client.release(&case).await.changed, 9);
        assert_eq!(bucket.keys().await, [key(0), key(1)]);
        bucket.client.release(&other).await;
        eventually_eq!(bucket.agreeing(0..10, ReplicaState::Absent).await, 10);
        eventually_eq!(traces(&cluster.nodes, &secret), NO_FILE);
        assert_eq!(reason(bucket.client.try_release(&case, false).await), "UNKNOWN_HOLD");
    })
    .await;
}

#[tokio::test]
async fn a_sweep_does_not_read_what_is_held() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Ttl::Sweeper.of(2)).await;
    bucket.hold("case", |_| {}).await;
    bucket.load(0..1000).await;
    bucket.client.await_agreed(now().plus(std::time::Duration::from_secs(2))).await;
    let sweeps = cluster.metric("ebb_sweeps_total").await;
    eventually!(cluster.metric("ebb_sweeps_total").await > sweeps + 2);
    assert_eq!(cluster.metric("ebb_sweep_examined_total").await, 0);
    let old = |filter: &mut v1::Filter| filter.older_than = seconds(1);
    assert_eq!((bucket.count(old).await.held, bucket.readable(0..1000).await), (1000, 1000));
}

#[tokio::test]
async fn a_delete_or_a_replacing_put_is_refused_by_name_even_where_the_value_has_not_arrived() {
    let mut cluster = Cluster::of(3).without_exchanges().start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    store(&bucket, "k", "v", "c1").await;
    let earlier = bucket.get("k").await.context;
    bucket.hold("case 17", of_customer("c1")).await;
    for context in [earlier, bucket.get("k").await.context] {
        let refusal =
            bucket.try_put("k", "w", |put| put.context = context.clone()).await.unwrap_err();
        assert!(refusal.message().contains("\"case 17\""), "{refusal}");
        assert_eq!(reason(try_delete(&bucket, "k", context).await), "HELD");
    }
    assert_eq!(reason(try_delete(&bucket, "k", Default::default()).await), "HELD");
    let beside = bucket.put("k", "beside").await;
    assert_eq!((bucket.values("k").await.len(), beside.len()), (2, 0));
    store(&bucket, "another's", "v", "c2").await;
    let stale = bucket.replace("another's", "w").await;
    bucket.delete("another's").await;
    eventually_eq!(bucket.states("another's").await, [ReplicaState::Absent; 3]);
    bucket.put_over("another's", "again", &stale).await;

    // The third node coordinates some of these keys, and lacks them all.
    cluster.kill(&[2]).await;
    let theirs = |_, put: &mut v1::PutRequest| put.indexes = vec![entry("customer", text("c1"))];
    let contexts = bucket.load_with(0..20, theirs).await;
    cluster.lose_notes().await;
    cluster.start_all().await;
    let bucket = bucket.via(cluster.client());
    for (at, context) in contexts.into_iter().enumerate() {
        let refusal = match at % 2 {
            0 => bucket.try_put(&key(at), "w", |put| put.context = context).await.map(drop),
            _ => try_delete(&bucket, &key(at), context).await,
        };
        assert_eq!(reason(refusal), "HELD");
    }
    bucket.client.release("case 17").await;
    bucket.delete("k").await;
    assert_eq!((bucket.readable(0..20).await, bucket.get("k").await.found), (20, false));
}

#[tokio::test]
async fn an_erase_and_a_drop_pass_over_it_and_only_the_drop_takes_it_on_release() {
    let mut cluster = Cluster::of(3).start().await;
    let erased = cluster.client().create("t", Props::default()).await;
    let dropped = erased.sibling("dropped");
    for bucket in [&erased, &dropped] {
        bucket.load(0..30).await;
    }
    dropped.put(&format!("{}x", key(0)), &tag(1)).await;
    erased.sibling("").hold("case", prefixed("k000000")).await;

    let counted = erased.count(|_| {}).await;
    assert_eq!((counted.count, counted.held), (20, 10));
    let job = erased.client.await_done(&erased.erase(|_, _| {}).await).await;
    assert_eq!((job.changed, job.held, &job.holds[..]), (20, 10, &["case".to_owned()][..]));
    let preview = dropped.drop_with(|drop| drop.validate_only = true).await;
    assert_eq!((preview.would_drop, preview.held), (20, 11));
    let job = dropped.client.await_done(&dropped.drop_with(|_| {}).await.job_id).await;
    assert_eq!((job.changed, job.held), (20, 11));

    cluster.kill_all();
    cluster[2].wipe("vnode");
    cluster.start_all().await;
    let (erased, dropped) = (erased.via(cluster.client()), dropped.via(cluster.client()));
    eventually_eq!(dropped.agreeing(0..10, ReplicaState::Live).await, 10);
    scrub(&dropped).await;
    assert_eq!((dropped.keys().await.len(), erased.keys().await.len()), (11, 10));

    assert_eq!(erased.client.try_release("case", true).await.unwrap().would_expire, 11);
    erased.client.release("case").await;
    assert_eq!((dropped.census().await, erased.keys().await.len()), ([0; 3], 10));
    eventually_eq!(traces(&cluster.nodes, &tag(1)), NO_FILE);
}

#[tokio::test]
async fn a_purge_lists_the_holds_and_takes_their_objects_on_release_in_every_cluster() {
    let (x, y) = pair(Cluster::of(3), Cluster::of(1)).await;
    let everyone = || x.nodes.iter().chain(&y.nodes);
    let bucket = x.client().create("t", Props::default()).await;
    let (who, held, free) = (tag(1), tag(2), tag(3));
    store(&bucket, &format!("case/{held}"), &held, &who).await;
    store(&bucket, "free", &free, &who).await;
    store(&bucket, "case/another's", "v", "c2").await;
    bucket.hold("by key", prefixed("case/")).await;
    let of_him = |filter: &mut v1::Filter| (of_customer(&who)(filter), prefixed("case")(filter)).0;
    bucket.hold("by term", of_him).await;

    let purge = |erase: &mut v1::EraseKeysRequest, filter: &mut v1::Filter| {
        erase.purge = true;
        of_customer(&who)(filter);
    };
    let counted = bucket.try_erase(ChangeMethod::Count, purge).await.unwrap();
    assert_eq!((counted.count, counted.held), (1, 1));
    let job = bucket.client.await_done(&bucket.erase(purge).await).await;
    let receipt = x.ebb(&format!("job receipt {}", job.job_id)).await.json()["receipt"].clone();
    assert_eq!((&receipt["erased"], &receipt["held"]), (&1.into(), &1.into()));
    assert_eq!(receipt["holds"], serde_json::json!(["by key", "by term"]));
    assert_eq!(traces(everyone(), &free), NO_FILE);

    y.client().release("by key").await;
    assert_eq!(holds_on(&bucket, &format!("case/{held}")).await, ["by term"]);
    bucket.client.release("by term").await;
    assert_eq!(bucket.keys().await, ["case/another's"]);
    let jobs = bucket.client.jobs().list_jobs(v1::ListJobsRequest::default()).await.unwrap();
    for job in jobs.get_ref().jobs.iter().filter(|job| job.left_by_holds) {
        bucket.client.await_done(&job.job_id).await;
    }
    for text in [&held, &who] {
        eventually_eq!(traces(everyone(), text), NO_FILE);
    }
}

#[tokio::test]
async fn a_hold_is_in_force_when_every_peer_has_it_and_what_it_let_expire() {
    let (mut x, mut y) = pair(Cluster::of(1), Cluster::of(1)).await;
    let here = x.client().create("t", Ttl::Sweeper.of(15)).await;
    let there = at_peer(&here, &y).await;
    here.load(0..20).await;
    eventually_eq!(there.readable(0..20).await, 20);
    y.kill_all();
    let job = here.try_hold("case", |_, _| {}).await.unwrap().job_id;
    here.client.await_blocked(&job, "y").await;
    assert_eq!(here.client.list_holds().await, [("case".to_owned(), HoldState::Placing)]);
    x.kill_all();
    y.start_all().await;
    let there = there.via(y.client());
    eventually_eq!(there.agreeing(0..20, ReplicaState::Tombstone).await, 20);

    x.start_all().await;
    let here = here.via(x.client());
    here.client.await_done(&job).await;
    assert_eq!(there.readable(0..20).await, 20);
    assert_eq!(reason(try_delete(&there, &key(0), Default::default()).await), "HELD");
    let listed = y.ebb("job list --kind place-hold").await.ok();
    assert!(listed.contains("a hold of x"), "{listed}");
    here.client.release("case").await;
    for cluster in [&x, &y] {
        eventually!(cluster.client().list_holds().await.is_empty());
        let trail = cluster.client().trail().await.unwrap();
        let of_holds = trail.iter().filter(|it| it.kind == "hold" && it.outcome == "accepted");
        let calls = Vec::from_iter(of_holds.map(|it| (&*it.call, &*it.details["hold"])));
        assert_eq!(calls, [("PlaceHold", "case"), ("ReleaseHold", "case")]);
    }
    assert_eq!(there.readable(0..20).await, 0);
}

#[tokio::test]
async fn while_it_is_placed_nothing_that_it_covers_expires_and_no_drop_is_made() {
    let mut cluster = Cluster::of(3).start().await;
    let bucket = cluster.client().create("t", Ttl::Backend.of(30 * DAY)).await;
    let due_soon = |_, put: &mut v1::PutRequest| {
        (put.indexes, put.w) = (vec![entry("customer", text("c1"))], Some("all".into()));
        aged(put, 30 * DAY - 15);
    };
    bucket.load_with(0..20, due_soon).await;
    let due = at(bucket.get(&key(19)).await.siblings[0].expires_at);
    cluster.kill(&[2]).await;
    let job = bucket.try_hold("case", |_, filter| of_customer("c1")(filter)).await.unwrap().job_id;
    bucket.client.await_blocked(&job, "n3").await;
    assert_eq!(reason(bucket.try_drop(|_| {}).await), "HELD");
    assert_eq!(reason(bucket.try_update(Ttl::Backend.of(60 * DAY), |_| {}).await), "HELD");
    bucket.sibling("other").drop_with(|_| {}).await;
    cluster.ebb(&format!("job cancel {job}")).await.fails(2, "release the hold");
    bucket.client.await_agreed(due).await;
    cluster.start_all().await;
    bucket.client.await_done(&job).await;
    assert_eq!(bucket.agreeing(0..20, ReplicaState::Live).await, 20);
}

#[tokio::test]
async fn it_revives_nothing_that_a_drop_hides_and_covers_what_the_undo_brings_back() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    bucket.load_with(0..10, |_, put| aged(put, 9 * DAY)).await;
    let job = bucket.drop_with(|drop| drop.no_undo = false).await.job_id;
    assert_eq!((bucket.hold("case", |_| {}).await.held, bucket.readable(0..10).await), (0, 0));
    bucket.client.try_undo(&job).await.unwrap();
    assert_eq!(reason(try_delete(&bucket, &key(0), Default::default()).await), "HELD");
    eventually_eq!(bucket.client.list_holds().await, [("case".to_owned(), HoldState::InForce)]);
    assert_eq!(bucket.update(Ttl::Sweeper.of(DAY)).await.held, 10);
    assert_eq!(bucket.readable(0..10).await, 10);
}

#[tokio::test]
async fn a_hold_comes_back_with_a_backup() {
    let mut cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Ttl::Backend.of(1)).await;
    cluster.ebb("hold place case t/b --key k --reason subpoena --wait").await.ok();
    bucket.put("k", "v").await;
    cluster.ebb("backup create backup --wait").await.ok();
    let mut restored = Cluster::of(1).stopped();
    let restore = format!("backup restore backup --data-dir {}", restored.dir().display());
    cluster.ebb(&restore).await.ok();
    cluster.kill_all();
    restored.start_all().await;
    let bucket = bucket.via(restored.client());
    scrub(&bucket).await;
    assert_eq!(holds_on(&bucket, "k").await, ["case"]);
    let shown = restored.ebb("hold show case --output json").await.json()["holds"][0].clone();
    assert_eq!((&shown["overdue"], &shown["reason"]), (&1.into(), &"subpoena".into()));
    restored.ebb("hold release case").await.fails(5, "remove 1 overdue object");
    restored.ebb("hold release case --yes --wait").await.ok();
    assert!(!bucket.get("k").await.found);
}

#[tokio::test]
async fn a_hold_that_would_not_mean_what_was_asked_is_refused() {
    let (source, mirror) = tokio::join!(Cluster::of(1).start(), Cluster::of(1).start());
    let bucket = source.client().create("t", Props::default()).await;
    let refusal = async |name, edit: fn(&mut v1::Filter)| {
        reason(bucket.try_hold(name, |_, filter| edit(filter)).await)
    };
    assert_eq!(refusal("", |_| {}).await, "INVALID_ARGUMENT");
    assert_eq!(refusal("h", |it| it.older_than = seconds(1)).await, "INVALID_ARGUMENT");
    assert_eq!(refusal("h", |it| prefixed("")(it)).await, "INVALID_ARGUMENT");
    assert_eq!(refusal("h", |it| of_customer("c1")(it)).await, "UNKNOWN_INDEX");
    assert_eq!(refusal("h", |it| it.bucket_type = "none".into()).await, "UNKNOWN_TYPE");
    bucket.hold("h", |_| {}).await;
    assert_eq!(bucket.try_hold("h", |_, _| {}).await.unwrap().job_id, "");
    assert_eq!(refusal("h", |it| prefixed("k")(it)).await, "HOLD_EXISTS");

    mirror.client().create("t", Props::default()).await.hold("its own", |_| {}).await;
    let link = source.client().try_add_peer("mirror", mirror.addresses(), &[]).await;
    assert!(link.unwrap_err().message().contains("holds of its own"));
}

#[tokio::test]
async fn a_sibling_that_shows_again_is_held_and_a_purge_of_its_object_counts_it() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let siblings = |on| Props { allow_mult: Some(on), ..Props::default() };
    store(&bucket, "k", "older", "c1").await;
    store(&bucket, "k", "newer", "c2").await;
    bucket.update(siblings(false)).await;
    assert_eq!(bucket.hold("case", of_customer("c1")).await.held, 0);
    bucket.update(siblings(true)).await;
    eventually_eq!(bucket.client.list_holds().await, [("case".to_owned(), HoldState::InForce)]);
    assert_eq!(holds_on(&bucket, "k").await, ["case"]);

    let elsewhere = cluster.client().create("other", Props::default()).await;
    store(&elsewhere, "k", "v", "c2").await;
    elsewhere.hold("no business of the purge", of_customer("c2")).await;
    let purge = bucket.erase(|erase, filter| (erase.purge = true, of_customer("c2")(filter)).0);
    let job = bucket.client.await_done(&purge.await).await;
    assert_eq!((job.matched, job.changed, job.held, job.holds), (1, 1, 1, vec!["case".to_owned()]));
    assert!(at(bucket.get("k").await.siblings[0].expires_at) < now());
}

#[tokio::test]
async fn an_import_reports_the_rows_of_held_keys_and_stores_the_others() {
    let cluster = Cluster::of(1).start().await;
    let bucket = cluster.client().bucket("", "b");
    bucket.put("held", "v").await;
    bucket.hold("case", prefixed("held")).await;
    let rows = b"id,text\nheld,new\nfree,new\n";
    cluster
        .ebb_with_input("import b - --format csv", rows)
        .await
        .fails(2, "line 2: the key's value is under the hold");
    assert_eq!(
        (bucket.values("held").await, bucket.get("free").await.found),
        (vec!["v".into()], true)
    );
}

#[tokio::test]
async fn a_release_does_not_guess_among_holds_that_two_clusters_have_named_alike() {
    let (x, y) = tokio::join!(Cluster::of(1).start(), Cluster::of(1).start());
    y.client().create("local", Props::default()).await.hold("case", |_| {}).await;
    let shared = x.client().create("shared", Props::default()).await;
    x.client().try_add_peer("y", y.addresses(), &["shared"]).await.unwrap();
    shared.hold("case", |_| {}).await;
    y.ebb("hold release case --yes").await.fails(2, "several types");
    y.ebb("hold release case --yes --bucket-type shared").await.fails(5, "read-only");
    y.ebb("hold release case --yes --bucket-type local --wait").await.ok();
    assert_eq!(y.client().list_holds().await.len(), 1);
}

#[tokio::test]
async fn placing_one_dates_no_write_ahead() {
    let cluster = Cluster::of(1).set("cluster.max_clock_offset", "2s").start().await;
    let bucket = cluster.client().create("t", Props::default()).await;
    let placed = bucket.try_hold("case", |_, filter| filter.key_prefix = Some("held".into()));
    let write = async {
        eventually!({
            bucket.put("k", "v").await;
            let siblings = bucket.get("k").await.siblings;
            assert!(siblings.iter().all(|sibling| at(sibling.last_modified) <= now()));
            let holds = bucket.client.holds().list_holds(v1::ListHoldsRequest::default()).await;
            holds.unwrap().get_ref().holds.iter().any(|hold| hold.state() == HoldState::InForce)
        });
    };
    tokio::join!(placed, write).0.unwrap();
}

#[tokio::test]
async fn an_erase_whose_part_runs_after_a_release_leaves_the_clusters_alike() {
    let without_sweeper = [("node.roles", "gateway,vnode,aae,control,repl")];
    let mirror =
        Cluster::of(0).member("n1", &without_sweeper).member("s", &[("node.roles", "sweeper")]);
    let (source, mut mirror) = tokio::join!(Cluster::of(1).start(), mirror.start());
    let bucket = source.client().create("t", Props::default()).await;
    bucket.client.add_peer("mirror", vec![mirror[0].cluster.clone()]).await;
    bucket.put("k", "v").await;
    bucket.hold("case", |_| {}).await;
    mirror[1].kill();
    let erase = bucket.erase(|_, _| {}).await;
    eventually!(mirror.ebb("job list --kind erase --active").await.ok().lines().count() > 1);
    bucket.client.try_release("case", false).await.unwrap();
    let copy = bucket.via(mirror.client());
    eventually!(copy.get("k").await.siblings[0].holds.is_empty());
    mirror[1].spawn();
    bucket.client.await_done(&erase).await;
    assert_eq!((bucket.get("k").await.found, copy.get("k").await.found), (false, false));
}
