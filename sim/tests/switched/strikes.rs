//! What a keeper's verdict does to a watch that has changed since it was offered.

use kv_core::Stamp;
use kv_core::records::encoding::{decode, digest};
use kv_core::replication::departures::Watch;
use proto::internal::control_client::ControlClient;
use proto::internal::control_request::Kind;
use proto::internal::offer_response::Offer;
use proto::internal::strike_request::Release;
use proto::internal::vnode_client::VnodeClient;
use proto::internal::{ControlRequest, StrikeRequest, WatchesRequest};
use proto::v1::Props;

use crate::switch::on_cluster;

#[test]
fn a_store_lets_a_watch_go_only_as_it_offered_it() {
    on_cluster(1, async |client, switch| {
        let props = Props { backend_object_ttl: ebb_tests::seconds(3600), ..Props::default() };
        let bucket = client.create("t", props).await;
        bucket.feed("f").await;
        bucket.put("k", "v").await;

        let port = switch.channel("n0:7701");
        let ask = ControlRequest { kind: Some(Kind::PublicKey(true)), ..Default::default() };
        let view = ControlClient::new(port.clone()).ask(ask).await.unwrap().into_inner().view;
        let feed = view.unwrap().catalog.unwrap().value.unwrap().feeds["f"].id;
        let offers = async || {
            let until = Stamp::MAX.0 / 2;
            let all = WatchesRequest { feed, until, ..WatchesRequest::default() };
            VnodeClient::new(port.clone()).offer(all).await.unwrap().into_inner().offers
        };
        let release = async |Offer { timer, watch }| {
            let watch_digest = digest(&decode::<Watch>(&watch).unwrap());
            let released = vec![Release { timer, watch_digest }];
            let strike = StrikeRequest { feed, released, ..StrikeRequest::default() };
            VnodeClient::new(port.clone()).strike(strike).await.unwrap();
        };

        let outdated = offers().await.remove(0);
        bucket.touch("k").await;
        release(outdated).await;
        let mut left = offers().await;
        assert_eq!(left.len(), 1);
        release(left.remove(0)).await;
        assert_eq!(offers().await, []);
    });
}
