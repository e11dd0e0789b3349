//! The layout of stored keys. `|` is a NUL after a name; numbers are big-endian.
//!
//! ```text
//! object     type | bucket | partition key
//! by time    type | bucket | partition time key     the LMD index and the tombstone index
//! index      type | bucket | name | term key
//! deadline   type | bucket | list time key
//! hint, note member | type | bucket | key
//! by segment n_val segment type | bucket | key
//! ```

use std::ops::Range;

use crate::layout::ring::Partition;
use crate::layout::tree;
use crate::records::index::{IndexEntry, Match, Term};
use crate::{Address, Error, Reason, Result, Stamp};

/// A range of stored keys; the end is excluded.
pub type KeyRange = Range<Vec<u8>>;

const NUMBER: u8 = 1;
const TEXT: u8 = 2;

fn garbled() -> Error {
    Reason::Corrupt.because("a stored key cannot be decoded")
}

pub fn text(bytes: &[u8]) -> Result<&str> {
    std::str::from_utf8(bytes).map_err(|_| garbled())
}

/// Flips the sign bit, so that byte order is numeric order.
fn ordered(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

/// The least key greater than `key`.
pub fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// All the keys that start with `prefix`.
pub fn starting_with(prefix: &[u8]) -> KeyRange {
    let mut end = prefix.to_vec();
    while end.pop_if(|last| *last == u8::MAX).is_some() {}
    match end.last_mut() {
        Some(last) => *last += 1,
        None => end = everything().end,
    }
    prefix.to_vec()..end
}

/// Every key: none starts with 0xff, which is neither UTF-8 nor the top of a real number.
pub fn everything() -> KeyRange {
    Vec::new()..vec![u8::MAX]
}

pub fn name_prefix(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

pub fn bucket_prefix(bucket_type: &str, bucket: &str) -> Vec<u8> {
    [bucket_type.as_bytes(), &[0], bucket.as_bytes(), &[0]].concat()
}

/// Splits the first name off a key.
pub fn split_name(stored: &[u8]) -> Result<(&str, &[u8])> {
    let end = stored.iter().position(|&byte| byte == 0).ok_or_else(garbled)?;
    Ok((text(&stored[..end])?, &stored[end + 1..]))
}

/// Splits a key into its type, its bucket and the rest.
pub fn split_bucket(stored: &[u8]) -> Result<(&str, &str, &[u8])> {
    let (bucket_type, rest) = split_name(stored)?;
    let (bucket, rest) = split_name(rest)?;
    Ok((bucket_type, bucket, rest))
}

/// The length of what lies between the bucket and the key in an object key.
pub const OBJECT_INFIX: usize = size_of::<Partition>();
/// The same in a key that is ordered by time.
pub const TIME_INFIX: usize = OBJECT_INFIX + size_of::<Stamp>();

pub fn by_key(bucket_prefix: &[u8], partition: Partition, key: &[u8]) -> Vec<u8> {
    [bucket_prefix, &partition.to_be_bytes(), key].concat()
}

pub fn by_time(bucket_prefix: &[u8], partition: Partition, time: Stamp, key: &str) -> Vec<u8> {
    [bucket_prefix, &partition.to_be_bytes(), &ordered(time.0), key.as_bytes()].concat()
}

pub fn object(address: &Address, partition: Partition) -> Vec<u8> {
    by_key(address.bucket_prefix(), partition, address.key().as_bytes())
}

pub fn timed(address: &Address, partition: Partition, time: Stamp) -> Vec<u8> {
    by_time(address.bucket_prefix(), partition, time, address.key())
}

/// The user's key: what follows the first `skip` bytes.
pub fn key_after(stored: &[u8], skip: usize) -> Result<&str> {
    text(stored.get(skip..).ok_or_else(garbled)?)
}

pub fn parse_object(stored: &[u8]) -> Result<Address> {
    let (bucket_type, bucket, rest) = split_bucket(stored)?;
    Address::new(bucket_type, bucket, key_after(rest, OBJECT_INFIX)?)
}

pub fn deadline_prefix(bucket_prefix: &[u8], list: u8) -> Vec<u8> {
    [bucket_prefix, &[list]].concat()
}

pub fn deadline(bucket_prefix: &[u8], list: u8, time: Stamp, key: &str) -> Vec<u8> {
    [bucket_prefix, &[list], &ordered(time.0), key.as_bytes()].concat()
}

pub fn parse_deadline(stored: &[u8]) -> Result<(Address, u8, Stamp)> {
    let (bucket_type, bucket, rest) = split_bucket(stored)?;
    let (&[list, time @ ..], key) = rest.split_first_chunk::<9>().ok_or_else(garbled)?;
    let time = Stamp(i64::from_be_bytes(time) ^ i64::MIN);
    Ok((Address::new(bucket_type, bucket, text(key)?)?, list, time))
}

pub fn hint(member: &str, address: &Address) -> Vec<u8> {
    [member.as_bytes(), &[0], address.joined().as_bytes()].concat()
}

pub fn parse_hint(stored: &[u8]) -> Result<(&str, Address)> {
    let (member, joined) = split_name(stored)?;
    Ok((member, Address::from_joined(text(joined)?)?))
}

pub fn segment_prefix(n_val: u32, segment: u32) -> Vec<u8> {
    [&[n_val as u8][..], &segment.to_be_bytes()].concat()
}

pub fn by_segment(n_val: u32, address: &Address) -> Vec<u8> {
    let mut key = segment_prefix(n_val, tree::segment(address, tree::CACHED_SIZE));
    key.extend_from_slice(address.joined().as_bytes());
    key
}

pub fn parse_by_segment(stored: &[u8]) -> Result<(u32, Address)> {
    let ([n_val, ..], joined) = stored.split_first_chunk::<5>().ok_or_else(garbled)?;
    Ok((u32::from(*n_val), Address::from_joined(text(joined)?)?))
}

pub fn index_prefix(bucket_prefix: &[u8], name: &str) -> Vec<u8> {
    [bucket_prefix, name.as_bytes(), &[0]].concat()
}

/// Text is shifted up by one, which UTF-8 leaves room for, so that NUL can end it and order holds.
pub fn with_term(index_prefix: &[u8], term: &Term, key: &str) -> Vec<u8> {
    let mut stored = index_prefix.to_vec();
    match term {
        Term::Number(number) => {
            stored.push(NUMBER);
            stored.extend(ordered(*number));
        }
        Term::Text(text) => {
            stored.push(TEXT);
            stored.extend(text.bytes().map(|byte| byte + 1));
            stored.push(0);
        }
    }
    stored.extend_from_slice(key.as_bytes());
    stored
}

pub fn index(address: &Address, entry: &IndexEntry) -> Vec<u8> {
    with_term(&index_prefix(address.bucket_prefix(), &entry.name), &entry.term, address.key())
}

/// Decodes what follows the index prefix.
pub fn parse_match(stored: &[u8]) -> Result<Match> {
    let (term, key) = match stored.split_first() {
        Some((&NUMBER, rest)) => {
            let (number, key) = rest.split_first_chunk().ok_or_else(garbled)?;
            (Term::Number(i64::from_be_bytes(*number) ^ i64::MIN), key)
        }
        Some((&TEXT, rest)) => {
            let end = rest.iter().position(|&byte| byte == 0).ok_or_else(garbled)?;
            let unshifted = rest[..end].iter().map(|byte| byte - 1).collect();
            (Term::Text(String::from_utf8(unshifted).map_err(|_| garbled())?), &rest[end + 1..])
        }
        _ => return Err(garbled()),
    };
    Ok(Match { term, key: text(key)?.to_owned() })
}

/// The stored entries of an index whose terms are numbers, or else text.
pub fn kind_range(index_prefix: &[u8], numeric: bool) -> KeyRange {
    starting_with(&[index_prefix, &[if numeric { NUMBER } else { TEXT }]].concat())
}
