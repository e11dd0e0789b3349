//! Under `ttl_from = first_write`, nothing moves a key's expiry.

use ebb_tests::{Cluster, eventually};
use proto::v1::{self, Props, TtlFrom};

use crate::{DAY, Ttl, aged, for_both_ttls};

fn from_the_first(props: Props) -> Props {
    Props { ttl_from: Some(TtlFrom::FirstWrite.into()), ..props }
}

fn dates(got: &v1::GetResponse) -> Vec<[Option<prost_types::Timestamp>; 2]> {
    got.siblings.iter().map(|sibling| [sibling.last_modified, sibling.expires_at]).collect()
}

#[tokio::test]
async fn a_correction_a_repeat_and_a_touch_keep_the_date() {
    let cluster = Cluster::of(3).start().await;
    for_both_ttls(async |ttl| {
        let allow_mult = Some(ttl == Ttl::Sweeper);
        let props = from_the_first(Props { allow_mult, ..ttl.of(30 * DAY) });
        let bucket = cluster.client().create(&ttl.name(), props).await;
        bucket.try_put("k", "tpyo", |put| aged(put, 20 * DAY)).await.unwrap();
        let first = bucket.get("k").await;

        bucket.replace("k", "typo").await;
        bucket.put("k", "typo").await;
        assert_eq!(bucket.touch("k").await.expires_at, first.siblings[0].expires_at);
        let context = bucket.try_get("k", |get| get.touch = true).await.unwrap().context;
        let conditional =
            |put: &mut v1::PutRequest| (put.context, put.if_not_modified) = (context, true);
        bucket.try_put("k", "right", conditional).await.unwrap();
        let short_lived = |put: &mut v1::PutRequest| put.ttl = ebb_tests::seconds(DAY);
        let imported =
            |put: &mut v1::PutRequest| put.last_modified = first.siblings[0].last_modified;
        if ttl == Ttl::Backend {
            assert_eq!(
                ebb_tests::reason(bucket.try_put("k", "v", short_lived).await),
                "INVALID_ARGUMENT"
            );
            let again = bucket.try_put("k", "tpyo", imported).await.unwrap();
            assert_eq!(again.outcome(), v1::PutOutcome::NewerExists);
        }
        assert_eq!(bucket.values("k").await, ["right"]);
        assert_eq!(dates(&bucket.get("k").await), dates(&first));

        bucket.delete("k").await;
        bucket.put("k", "anew").await;
        assert_ne!(dates(&bucket.get("k").await), dates(&first));
    })
    .await;
}

#[tokio::test]
async fn a_session_ends_however_often_it_is_used() {
    let cluster = Cluster::of(1).start().await;
    let props = from_the_first(Props { allow_mult: Some(false), ..Ttl::Backend.of(2) });
    let bucket = cluster.client().create("t", props).await;
    bucket.put("k", "v").await;
    eventually!(!bucket.touch("k").await.found);
}
