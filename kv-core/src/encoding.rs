//! The byte form of objects, on disk and between nodes.
//!
//! An object is the format byte, its head and the length of each body in postcard, and then the
//! bodies. A head can so be read without touching a value, and a body without copying it.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::write::Actor;
use crate::{Error, Object, Reason, Result, ensure};

/// The format of everything stored: data directories, records and tokens.
pub const FORMAT: u8 = 1;

fn corrupt(detail: impl std::fmt::Display) -> Error {
    Reason::Corrupt.because(format!("a record cannot be decoded: {detail}"))
}

pub(crate) fn append(bytes: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("plain data always fits a Vec")
}

pub(crate) fn take<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    postcard::take_from_bytes(bytes).map_err(corrupt)
}

fn after_format(bytes: &[u8]) -> Result<&[u8]> {
    match bytes.split_first() {
        Some((&FORMAT, rest)) => Ok(rest),
        Some((format, _)) => Err(corrupt(format_args!("its format is {format}, not {FORMAT}"))),
        None => Err(corrupt("it is empty")),
    }
}

/// Encodes a small value behind the format byte.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    bytes.push(FORMAT);
    append(bytes, value)
}

/// Decodes the start of what [`encode`] wrote.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(take(after_format(bytes)?)?.0)
}

/// Encodes an object for the wire.
pub fn encode_object(object: &Object) -> Bytes {
    encode_record(object, None).into()
}

/// Encodes an object together with the actor that this store writes it with.
pub fn encode_record(object: &Object, actor: Option<Actor>) -> Vec<u8> {
    let lengths: Vec<_> =
        object.siblings.iter().map(|sibling| sibling.body.as_ref().map(Bytes::len)).collect();
    let mut bytes = Vec::with_capacity(160 + object.body_bytes());
    bytes.push(FORMAT);
    bytes = append(bytes, &(object, actor, lengths));
    for body in object.siblings.iter().filter_map(|sibling| sibling.body.as_ref()) {
        bytes.extend_from_slice(body);
    }
    bytes
}

/// Reads the head of an encoded head, object, record or index posting: all start with one.
pub fn decode_head(bytes: &[u8]) -> Result<Object> {
    let head: Object = decode(bytes)?;
    ensure!(head.is_well_formed(), Corrupt, "a record's siblings contradict its version vector");
    Ok(head)
}

pub fn decode_object(bytes: &Bytes) -> Result<Object> {
    Ok(decode_record(bytes)?.0)
}

pub fn decode_record(bytes: &Bytes) -> Result<(Object, Option<Actor>)> {
    let ((mut object, actor, lengths), bodies) =
        take::<(Object, Option<Actor>, Vec<Option<usize>>)>(after_format(bytes)?)?;
    if !object.is_well_formed() || lengths.len() != object.siblings.len() {
        return Err(corrupt("its siblings contradict its version vector"));
    }
    let mut bodies = bytes.slice(bytes.len() - bodies.len()..);
    for (sibling, length) in object.siblings.iter_mut().zip(lengths) {
        if length.is_some_and(|length| length > bodies.len()) {
            return Err(corrupt("it is cut short"));
        }
        sibling.body = length.map(|length| bodies.split_to(length));
    }
    Ok((object, actor))
}

/// Encodes a value that clients hand back, with a checksum that also binds it to `subject`.
pub fn seal(value: &impl Serialize, subject: u64) -> Vec<u8> {
    with_checksum(encode(value), subject)
}

pub fn with_checksum(mut bytes: Vec<u8>, subject: u64) -> Vec<u8> {
    bytes.extend(checksum(&bytes, subject));
    bytes
}

/// The value in a sealed token, unless it is garbled or was issued for another subject.
pub fn unseal<T: DeserializeOwned>(token: &[u8], subject: u64) -> Option<T> {
    let (bytes, sum) = token.split_last_chunk()?;
    (*sum == checksum(bytes, subject)).then(|| decode(bytes).ok())?
}

/// A digest of a request's fixed parts, for use as the subject of its page tokens.
pub fn subject(parts: &impl Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&encode(parts))
}

/// A digest of metadata that is the same in every release: an unset property takes no part in it.
pub fn digest(value: &impl Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(value).expect("metadata has only string keys"))
}

fn checksum(bytes: &[u8], subject: u64) -> [u8; 4] {
    (xxhash_rust::xxh3::xxh3_64_with_seed(bytes, subject) as u32).to_be_bytes()
}
