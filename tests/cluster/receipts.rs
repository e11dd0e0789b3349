//! A purge's receipt names nobody, and can be checked with no cluster.

use ebb_tests::*;
use proto::v1::{self, Props};
use serde_json::{Value, json};

const EMAIL: &str = "jo@example.com";

async fn purge(bucket: &Bucket) -> String {
    let index = Some(having("email", text(EMAIL)));
    let request = |erase: &mut v1::EraseKeysRequest, filter: &mut v1::Filter| {
        (erase.purge, erase.reason, filter.index) = (true, "request 17".into(), index);
        erase.request_id = Some("17".into());
    };
    bucket.sibling("").erase(request).await
}

async fn customers(cluster: &Cluster) -> Bucket {
    let bucket = cluster.client().create("crm", Props::default()).await;
    let owned = |at: usize, put: &mut v1::PutRequest| {
        put.bucket = ["contacts", "orders", "orders"][at % 3].to_owned();
        put.indexes = vec![entry("email", text(if at < 6 { EMAIL } else { "al@example.com" }))];
    };
    bucket.load_with(0..12, owned).await;
    bucket
}

#[tokio::test]
async fn a_receipt_lists_every_holder_and_is_checked_with_no_cluster() {
    let (mut east, west) = tokio::join!(Cluster::of(3).start(), Cluster::of(1).start());
    east.client().add_peer("west", west.addresses()).await;
    let bucket = customers(&east).await;
    let key = east.ebb("cluster signing-key").await.ok().trim().to_owned();
    east.kill(&[2]).await;
    let job = purge(&bucket).await;
    east.ebb(&format!("job receipt {job}")).await.fails(5, "not done yet");
    east.start_all().await;
    bucket.client.await_done(&job).await;
    assert_eq!(purge(&bucket).await, job, "a repeated call is still known");

    let document = east.ebb(&format!("job receipt {job}")).await.ok();
    let receipt = &document.parse::<Value>().unwrap()["receipt"];
    assert_eq!(
        receipt["buckets"],
        json!([{"bucket": "contacts", "erased": 2}, {"bucket": "orders", "erased": 4}])
    );
    let holders = receipt["holders"].as_array().unwrap().iter().map(|holder| &holder["name"]);
    assert_eq!(Vec::from_iter(holders), ["n1", "n2", "n3", "west/n1"]);
    for cluster in [&east, &west] {
        let jobs = cluster.ebb("job list --output json").await.ok();
        assert!(jobs.contains("request 17") && !jobs.contains(EMAIL), "{jobs}");
    }

    east.kill_all();
    east.start_all().await;
    let again = east.grpcurl("Jobs/GetReceipt", json!({"job_id": job})).await.json();
    assert_eq!(again["document"], document.trim());

    let part = format!("fold erase crm/orders --index email={EMAIL} --key-prefix none --purge");
    let part = east.ebb(&format!("{part} --yes --wait --output json")).await.json();
    let part = east.ebb(&format!("job receipt {}", part["job_id"].as_str().unwrap())).await.ok();

    let other_key = west.ebb("cluster signing-key").await.ok();
    east.kill_all();
    drop(west);
    let verify = async |saved: &[u8], flags: String| {
        std::fs::write(east.dir().join("receipt.json"), saved).unwrap();
        let mut ebb = std::process::Command::new(binary());
        ebb.args(["receipt", "verify", "receipt.json", "--key"]).args(flags.split(' '));
        ebb.current_dir(east.dir());
        Output::of(ebb, b"").await
    };
    let crlf = format!("\u{feff}{}", document.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(crlf.encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [document.as_bytes(), crlf.as_bytes(), &utf16] {
        let said = verify(saved, format!("{key} --index email={EMAIL}")).await.ok();
        assert!(said.contains("west/n1 at") && said.contains("about what you named"), "{said}");
    }
    let (intact, edited) = (document.as_bytes(), document.replace("request 17", "request 18"));
    verify(intact, format!("{key} --index email=al@example.com")).await.fails(3, "another term");
    verify(part.as_bytes(), format!("{key} --index email={EMAIL}")).await.fails(3, "only part");
    verify(edited.as_bytes(), key.clone()).await.fails(5, "has been changed");
    verify(intact, other_key.trim().to_owned()).await.fails(5, "not signed with this key");
    verify(&intact[..100], key).await.fails(2, "not a receipt");
    verify(intact, "abc".to_owned()).await.fails(2, "32 bytes in Base64");
}
