//! When a version counts as gone, and what a feed's commands may drop.

use std::time::Duration;

use kv_core::cluster::feeds::Mark;
use kv_core::control::{Command, FeedChange, Proposal, State};
use kv_core::policy::expiry::Cuts;
use kv_core::policy::feeds::Feed;
use kv_core::policy::props::Props;
use kv_core::policy::scope::Scope;
use kv_core::records::object::Stamps;
use kv_core::replication::departures::{Cause, Evidence, Fate, Leaving, Rewrite, Shift, Watch};
use kv_core::{Object, Rules, Sibling, Stamp};

const TTL: Duration = Duration::from_secs(10);

fn second(number: i64) -> Stamp {
    Stamp(number * 1_000_000)
}

#[test]
fn a_version_is_gone_only_if_no_replica_can_bring_it_back() {
    let props = Props { backend_object_ttl: Some(TTL), ..Props::default() };
    let (rules, mut held) =
        (Rules::new(&props, &Props::default(), Cuts::default()), Object::default());
    let version =
        Sibling { dot: held.vector.mint(1), stamps: Stamps::at(second(0)), ..Sibling::default() };
    held.siblings.push(version.clone());
    let (deleted, absent, mut touched) = (held.erased(second(1)), Object::default(), held.clone());
    touched.siblings[0].stamps.touched_at = Some(second(9));
    let mut heard_too_late = touched.clone();
    heard_too_late.hollow_out(Some(second(11)), |_| true);

    let fate = |left: Option<Option<Cause>>, heads: &[&Object], quiet| {
        let left = left.map(|cause| Leaving { at: second(1), cause, author: Default::default() });
        let watch =
            Watch { address: String::new(), version: version.clone(), metadata: [].into(), left };
        let primaries = heads.iter().copied().cloned().collect();
        let evidence = Evidence {
            primaries,
            replicas: 3,
            have_all_answered: heads.len() == 3,
            ..Evidence::default()
        };
        watch.fate(&evidence, &rules, second(quiet))
    };
    let (delete, handoff, expiry) = (Some(Some(Cause::Deleted)), Some(None), None);
    assert_eq!(fate(delete, &[&deleted, &deleted], 0), Fate::Gone);
    assert_eq!(fate(delete, &[&deleted], 2), Fate::Doubtful, "its disk may be lost");
    assert_eq!(fate(delete, &[&deleted, &deleted, &held], 2), Fate::Doubtful);
    assert_eq!(
        fate(delete, &[&deleted, &deleted, &absent], 0),
        Fate::Doubtful,
        "it may be on its way"
    );
    assert_eq!(fate(delete, &[&absent, &absent, &absent], 2), Fate::Gone, "it has been reaped");
    assert_eq!(fate(handoff, &[&held, &held], 0), Fate::Elsewhere);
    assert_eq!(fate(handoff, &[&held, &absent, &absent], 2), Fate::Doubtful);
    assert_eq!(fate(expiry, &[&held, &held, &absent], 11), Fate::Gone);
    assert_eq!(fate(expiry, &[&held, &held], 11), Fate::Doubtful, "the third may have a Touch");
    assert_eq!(fate(expiry, &[&held, &held, &touched], 11), Fate::Doubtful);
    assert_eq!(fate(expiry, &[&held, &held, &heard_too_late], 11), Fate::Doubtful);
}

#[test]
fn a_repeated_put_removes_nothing_also_where_a_copy_lacks_its_value() {
    let rules = Rules::new(&Props::default(), &Props::default(), Cuts::default());
    let put_over = |old: &Object, digest: u8| {
        let (mut new, body) = (old.history(), Some(vec![digest].into()));
        let (dot, digest) = (new.vector.mint(1), Some(digest.into()));
        new.siblings.push(Sibling {
            dot,
            digest,
            body,
            stamps: Stamps::at(second(0)),
            ..Sibling::default()
        });
        new
    };
    let before = put_over(&Object::default(), 1);
    for (digest, is_hollow) in [(1, false), (1, true), (2, false), (2, true)] {
        let mut after = put_over(&before, digest);
        after.hollow_out(None, |_| is_hollow);
        let (author, now) = (Default::default(), second(1));
        let rewrite = Rewrite {
            before: &before,
            after: Some(&after),
            author,
            rules: &rules,
            agreed: now,
            now,
        };
        assert_eq!(matches!(rewrite.shifts().last(), Some(Shift::Repeated(_))), digest == 1);
    }
}

#[test]
fn no_page_that_waits_lies_under_a_drop() {
    let mut state = State::default();
    state.view.topology.value = std::sync::Arc::new(kv_core::cluster::topology::Topology {
        cluster_id: Some("c".to_owned()),
        ..Default::default()
    });
    let (scope, lineage) = (Scope::new("", None), state.view.feed_lineage());
    let feed = Feed {
        id: 7,
        name: "f".to_owned(),
        scope,
        retention: TTL,
        created_at: Stamp::MIN,
        ..Feed::default()
    };
    let mut apply = |change| {
        let (id, command) = (state.view.version + 1, Command::ChangeFeeds(change));
        let applied = state.apply(id, Proposal { id, command, asked: None });
        applied.ok().map(|_| state.view.catalog.pages_dropped_before(&feed))
    };
    let page = |page: u64| Mark { page, events: page, written_at: second(page as i64) };
    let append = |number, after| FeedChange::Append { feed: 7, page: page(number), after };
    let ack = |number| FeedChange::Ack { feed: 7, through: page(number), lineage };
    let trim = || FeedChange::Trim { feed: 7, lapsed: Mark::default(), horizon: Stamp::MIN };

    apply(FeedChange::Create(feed.clone())).unwrap();
    (1..=2).for_each(|number| _ = apply(append(number, Stamp::MIN)).unwrap());
    assert_eq!(apply(append(2, Stamp::MIN)), None, "another keeper was first");
    assert_eq!([apply(ack(3)), apply(trim())], [None, Some(Stamp::MIN)]);
    apply(ack(1)).unwrap();
    assert_eq!(apply(trim()), Some(second(1).next()));
    assert_eq!(apply(append(3, Stamp::MIN)), None, "the drop may have taken it");
    assert!(apply(append(3, second(2))).is_some());
}
