//! Feeds mutations of valid input to every decoder of Ebb's own. None may panic, and what one
//! accepts must come back the same from its encoder. `FUZZ_SEED` and `FUZZ_CASES` set the run.

use bytes::Bytes;
use kv_core::layout::keys;
use kv_core::policy::expiry::Cuts;
use kv_core::policy::props::Props;
use kv_core::records::content::Content;
use kv_core::records::encoding;
use kv_core::records::index::{IndexEntry, Term};
use kv_core::records::vector::Actor;
use kv_core::replication::context;
use kv_core::replication::write::{Coordinator, Outcome, Put};
use kv_core::scans::fold::{Order, Position};
use kv_core::scans::posting::Posting;
use kv_core::{Address, Object, Rules, Stamp};
use proto::page::Tokens;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::import::dates::Dates;
use crate::import::layout::Layout;
use crate::import::records::{FieldFlags, Mapping};
use crate::import::rows;

/// Bytes that mean something to one decoder or another.
const TOKENS: &[&[u8]] = &[
    b"\0",
    b"\x01",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"\"",
    b",",
    b";",
    b"\r",
    b"\n",
    b"-",
    b".",
    b"{",
    b"[",
    b"999999999",
    "é".as_bytes(),
];

fn mutate(rng: &mut StdRng, corpus: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = corpus.choose(rng).unwrap().clone();
    for _ in 0..rng.random_range(1..=4) {
        let (start, other) = (rng.random_range(0..=bytes.len()), corpus.choose(rng).unwrap());
        let end = bytes.len().min(start + *[0, 1, 1, 1, 2, 8, 1000].choose(rng).unwrap());
        let new = match rng.random_range(0..5) {
            0 => Vec::new(),
            1 => vec![rng.random()],
            2 => vec![rng.random_range(b'0'..=b'9')],
            3 => TOKENS.choose(rng).unwrap().to_vec(),
            _ => other[rng.random_range(0..other.len())..].iter().copied().take(12).collect(),
        };
        bytes.splice(start..end, new);
    }
    bytes
}

/// `accepts` says whether the decoder took the input. The mutations must reach both outcomes.
fn fuzz(corpus: &[Vec<u8>], accepts: impl Fn(&[u8]) -> bool) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (mut rng, cases) =
        (StdRng::seed_from_u64(setting("FUZZ_SEED", 1)), setting("FUZZ_CASES", 20_000));
    assert!(corpus.iter().all(|input| accepts(input)));
    let mut accepted = 0;
    for _ in 0..cases {
        let input = mutate(&mut rng, corpus);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| accepts(&input)));
        accepted +=
            u64::from(outcome.unwrap_or_else(|_| panic!("the input was {}", input.escape_ascii())));
    }
    assert!((1..cases).contains(&accepted), "{accepted} of {cases} were accepted");
}

fn address() -> Address {
    Address::new("type", "bucket", "key").unwrap()
}

fn entries() -> [IndexEntry; 2] {
    [Term::Number(-7), Term::Text("é\0".to_owned())]
        .map(|term| IndexEntry { name: "index".to_owned(), term })
}

/// A coordinator's write, with the object's own history as its context if `replaces`.
fn put_over(stored: &Object, actor: u64, replaces: bool) -> Option<Object> {
    let rules = Rules::new(
        &Props { backend_object_ttl: Some(kv_core::base::limits::DAY), ..Props::default() },
        &Props::default(),
        Cuts::default(),
    );
    let content = Content {
        metadata: [("a".into(), "b".into())].into(),
        indexes: entries().into(),
        value: "value".into(),
        ..Content::default()
    };
    let put = Put {
        context: if replaces { stored.history() } else { Object::default() },
        ttl: Some(kv_core::base::limits::TTL_MIN),
        ..Put::plain(content.encode(), 5)
    };
    let agreed = kv_core::policy::expiry::Agreed { time: Stamp(1 << 49), spread: Stamp(1 << 48) };
    let address = &kv_core::Address::new("t", "b", "k").ok()?;
    match (Coordinator { address, rules: &rules, actor, now: Stamp(1 << 50), agreed })
        .put(stored, &put)
    {
        Ok(Outcome::Stored(object, _)) => Some(object),
        _ => None,
    }
}

fn objects() -> [Object; 4] {
    let one = put_over(&Object::default(), 1, false).unwrap();
    let two = put_over(&one, u64::MAX, false).unwrap();
    let mut hollow = one.clone();
    hollow.hollow_out(Some(Stamp(1 << 51)), |_| true);
    [two.erased(Stamp(1 << 51)), one, two, hollow]
}

#[test]
fn stored_records() {
    let actor = Some(Actor { epoch: 1, id: 2 });
    fuzz(&objects().map(|object| encoding::encode_record(&object, actor)), |bytes| {
        let Ok((object, actor)) = encoding::decode_record(&Bytes::copy_from_slice(bytes)) else {
            return false;
        };
        assert_eq!(encoding::decode_head(bytes), Ok(object.clone().into_head()));
        assert_eq!(
            encoding::decode_record(&encoding::encode_record(&object, actor).into()),
            Ok((object.clone(), actor))
        );
        for content in object.siblings.iter().filter_map(|sibling| sibling.content().ok()) {
            assert_eq!(Content::decode(&content.encode()), Ok(content));
        }
        put_over(&object, 1, false).is_some()
    });
}

#[test]
fn index_postings() {
    let posting = |head: Object| {
        encoding::encode(&Posting {
            carriers: head.siblings.iter().map(|sibling| sibling.dot).collect(),
            head,
        })
    };
    fuzz(&objects().map(posting), |bytes| {
        let (Ok(head), Ok(posting)) =
            (encoding::decode_head(bytes), kv_core::scans::posting::decode_posting(bytes))
        else {
            return false;
        };
        assert_eq!(posting.head, head);
        true
    });
}

#[test]
fn stored_keys() {
    let address = address();
    fuzz(&[keys::object(&address, 3)], |key| {
        keys::parse_object(key)
            .inspect(|found| assert!(key.ends_with(found.key().as_bytes())))
            .is_ok()
    });
    fuzz(&[keys::hint("n1", &address)], |key| {
        keys::parse_hint(key)
            .inspect(|(member, found)| {
                assert_eq!(
                    keys::parse_hint(&keys::hint(member, found)),
                    Ok((*member, found.clone()))
                )
            })
            .is_ok()
    });
    fuzz(&[keys::by_segment(3, &address)], |key| {
        keys::parse_by_segment(key)
            .inspect(|(_, found)| assert!(key.ends_with(found.key().as_bytes())))
            .is_ok()
    });
    fuzz(&entries().map(|entry| keys::with_term(b"", &entry.term, "key")), |key| {
        keys::parse_match(key)
            .inspect(|found| assert_eq!(keys::with_term(b"", &found.term, &found.key), key))
            .is_ok()
    });
}

/// A token whose checksum is right, as anyone who knows the format can make one.
fn forged(sealed: &[u8], subject: u64) -> Vec<u8> {
    encoding::with_checksum(sealed[..sealed.len().saturating_sub(4)].to_vec(), subject)
}

#[test]
fn contexts() {
    let address = address();
    let rules = Rules::new(&Default::default(), &Default::default(), Default::default());
    fuzz(
        &objects().map(|object| context::encode(&address, &object, &rules, Stamp(0)).to_vec()),
        |bytes| {
            let Ok(Some(seen)) =
                context::decode(&address, &forged(bytes, address.placement_hash()), Stamp(1 << 52))
            else {
                return false;
            };
            let written = put_over(&seen, 1, true).unwrap();
            assert_eq!(encoding::decode_object(&encoding::encode_object(&written)), Ok(written));
            true
        },
    );
}

#[test]
fn page_tokens() {
    let position = Position {
        from: keys::object(&address(), 3),
        read_at: Some("n1".into()),
        order: Order::Time,
    };
    let (tokens, subject) = (Tokens::of(&"listing"), encoding::subject(&"listing"));
    fuzz(&[tokens.issue(Some(&position)).into_bytes()], |text| {
        tokens
            .read::<Position>(&String::from_utf8_lossy(text))
            .inspect(|read| assert!(text.is_empty() || read.as_ref() == Some(&position)))
            .is_ok()
    });
    fuzz(&[encoding::seal(&position, subject)], |bytes| {
        let read = encoding::unseal::<Position>(&forged(bytes, subject), subject);
        read.inspect(|read| {
            assert_eq!(tokens.read(&tokens.issue(Some(read))), Ok(Some(read.clone())))
        })
        .is_some()
    });
}

#[test]
fn dates() {
    let corpus = [
        "2024-01-31T10:00:00.5+01:00",
        "Wed, 31 Jan 2024 09:00:00 GMT",
        "1/31/2024 9:00 AM",
        "31.01.2024 09:00 +0100",
        "9999-12-29",
        "20240131090000",
        "1706691600.25",
        "1706691600000000000",
    ];
    fuzz(&corpus.map(Vec::from), |text| {
        let time = Dates::default().parse(&String::from_utf8_lossy(text));
        time.inspect(|time| assert!(proto::time::stamp("a time", Some(*time)).is_ok())).is_ok()
    });
}

#[test]
fn import_rows() {
    let corpus = [
        "Title\r\nID;At;n\r\n\"a\r\nb\";2024-01-31;1\r\n\r\nc;31.01.2024;\r\n",
        "id,at,n\na,1706691600,-5\n",
        "id\t at\t n\n\"a\"\"b\"\t 1706691600\t \"1.2E+03\"\n",
        r#"{"_id":{"$oid":"65"},"at":{"$date":{"$numberLong":"-1"}},"n":{"$numberInt":"1"}}"#,
        "{\"id\": 1, \"at\": 1706691600, \"n\": [1, \"2\"]}\n",
        r#"{"$ebb":1,"key":"k","value_base64":"/w==","indexes":[["n",1]],"last_modified":"2024-01-31T09:00:00Z","ttl":"1h"}"#,
    ];
    let fields = FieldFlags {
        time_field: Some("at".to_owned()),
        index_field: vec!["n:number".into()],
        ..FieldFlags::default()
    };
    let layout = Layout {
        key_fields: fields.key_fields(),
        other_fields: fields.other_fields(),
        ..Layout::default()
    };
    let mapping = Mapping { fields: fields.clone(), ..Mapping::default() };
    fuzz(&corpus.map(Vec::from), |file| {
        let (mut last_line, mut are_good) = (0, true);
        let read = rows::read(file, &layout, |line, row| {
            assert!(std::mem::replace(&mut last_line, line) < line);
            are_good &= row
                .and_then(|row| mapping.request(&row).or_else(|_| Mapping::default().request(&row)))
                .is_ok_and(|put| put.last_modified.is_some());
            true
        });
        read.is_ok() && are_good
    });
}
