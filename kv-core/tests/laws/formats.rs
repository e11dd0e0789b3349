//! Stored keys keep their order, and no bytes make a decoder panic.

use bytes::Bytes;
use kv_core::layout::{keys, tree};
use kv_core::records::content::Content;
use kv_core::records::encoding;
use kv_core::records::index::{Match, Term};
use kv_core::records::vector::Actor;
use kv_core::replication::context;
use kv_core::scans::query::Query;
use kv_core::{Address, Name, Object, Stamp};
use proptest::prelude::*;

use crate::objects::{history, replay};

fn term() -> impl Strategy<Value = Term> {
    prop_oneof![
        any::<i64>().prop_map(Term::Number),
        (-2..2i64).prop_map(Term::Number),
        "[\0\u{1}a\u{10ffff}]{0,3}".prop_map(Term::Text)
    ]
}

fn found() -> impl Strategy<Value = Match> {
    (term(), "[\0a\u{10ffff}]{1,2}").prop_map(|(term, key)| Match { term, key })
}

fn context_of(address: &Address, object: &Object) -> Bytes {
    let rules = kv_core::Rules::new(&Default::default(), &Default::default(), Default::default());
    context::encode(address, object, &rules, Stamp(0))
}

fn decode_everything(bytes: &Bytes) -> usize {
    let address = Address::new("t", "b", "k").unwrap();
    [
        encoding::decode_record(bytes).is_ok(),
        encoding::decode_head(bytes).is_ok(),
        Content::decode(bytes).is_ok(),
        context::decode(&address, bytes, Stamp::MAX).is_ok(),
        keys::parse_object(bytes).is_ok(),
        keys::parse_hint(bytes).is_ok(),
        keys::parse_by_segment(bytes).is_ok(),
        keys::parse_match(bytes).is_ok(),
    ]
    .into_iter()
    .filter(|decoded| *decoded)
    .count()
}

/// These place every stored key, so they can never change.
#[test]
fn the_key_hash_is_frozen() {
    let address = Address::new("", "flights", "UA1545/2013-01-01T10").unwrap();
    let ring = kv_core::cluster::plan::first_ring(64, [(&Name::from("n1"), "")]);
    assert_eq!(
        (
            address.placement_hash(),
            ring.partition(&address),
            tree::segment(&address, tree::CACHED_SIZE)
        ),
        (1_175_915_371_277_409_898, 4, 66_843)
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn records_and_contexts_come_back_as_they_were(history in history(), actor: Option<(u64, u64)>) {
        let ([object, ..], actor) = (replay(&history, true), actor.map(|(epoch, id)| Actor { epoch, id }));
        let record = Bytes::from(encoding::encode_record(&object, actor));
        prop_assert_eq!(encoding::decode_record(&record), Ok((object.clone(), actor)));
        prop_assert_eq!(encoding::decode_head(&record), Ok(object.clone().into_head()));
        let address = Address::new("t", "b", "k").unwrap();
        let seen = context::decode(&address, &context_of(&address, &object), Stamp::MAX).unwrap().unwrap();
        prop_assert_eq!((&seen.vector, &seen.hollows), (&object.vector, &object.hollows));
        prop_assert_eq!(seen.stamps.written_at, object.stamps.written_at);
        prop_assert!(object.siblings.iter().all(|sibling| seen.removes(sibling.dot)));
    }

    #[test]
    fn damaged_bytes_are_refused_or_decoded_but_never_panic(history in history(), at: prop::sample::Index, flip in 1..=255u8, noise: Vec<u8>) {
        let ([object, ..], address) = (replay(&history, true), Address::new("t", "b", "k").unwrap());
        let damage = |mut bytes: Vec<u8>| {
            let at = at.index(bytes.len());
            bytes[at] ^= flip;
            Bytes::from(bytes)
        };
        let record = encoding::encode_record(&object, None);
        prop_assert!(encoding::decode_record(&Bytes::copy_from_slice(&record[..at.index(record.len())])).is_err());
        prop_assert!(context::decode(&address, &damage(context_of(&address, &object).into()), Stamp::MAX).is_err());
        prop_assert!(decode_everything(&damage(record)) < 8 && decode_everything(&noise.into()) < 8);
    }

    #[test]
    fn index_keys_sort_as_matches_do(a in found(), b in found(), from in term(), to in term()) {
        let stored = |found: &Match| keys::with_term(b"i\0", &found.term, &found.key);
        prop_assert_eq!(stored(&a).cmp(&stored(&b)), a.cmp(&b));
        prop_assert_eq!(&keys::parse_match(&stored(&a)[2..]).unwrap(), &a);
        let is_inside = from <= a.term && a.term <= to;
        let query = Query { bucket_type: "t".into(), bucket: "b".into(), index: "i".into(), from: Some(from), to: Some(to) };
        prop_assert_eq!(kv_core::scans::query::query_range(b"i\0", &query).contains(&stored(&a)), is_inside);
    }

    #[test]
    fn time_keys_sort_by_time(a: i64, b: i64) {
        let stored = |time| keys::by_time(b"t\0b\0", 3, Stamp(time), "k");
        prop_assert_eq!(stored(a).cmp(&stored(b)), a.cmp(&b));
    }
}
