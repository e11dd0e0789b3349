//! The byte form of objects, on disk and between nodes.
//!
//! An object is the format byte, its head and the length of each body in postcard, and then the
//! bodies. A head can so be read without touching a value, and a body without copying it.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::records::format1;
use crate::records::vector::Actor;
use crate::{Error, Object, Reason, Result, ensure};

/// The format of everything stored: data directories, backups and records.
pub const FORMAT: u8 = 2;
/// Clients keep contexts and page tokens across an upgrade, so these have a version of their own.
const TOKEN: u8 = 1;

/// Whether this release reads what is stored in a format.
pub fn is_readable(format: u64) -> bool {
    (format1::FORMAT.into()..=FORMAT.into()).contains(&format)
}

fn corrupt(detail: impl std::fmt::Display) -> Error {
    Reason::Corrupt.because(format!("a record cannot be decoded: {detail}"))
}

pub(crate) fn append(bytes: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("plain data always fits a Vec")
}

pub(crate) fn take<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    postcard::take_from_bytes(bytes).map_err(corrupt)
}

/// The head that an encoded head, object, record or index posting starts with, and the rest.
pub(crate) fn split_head(bytes: &[u8]) -> Result<(Object, &[u8])> {
    let (head, rest): (Object, _) = match bytes.split_first() {
        Some((&FORMAT, rest)) => take(rest)?,
        Some((&format1::FORMAT, rest)) => {
            take::<format1::Head>(rest).map(|(head, rest)| (head.into(), rest))?
        }
        Some((format, _)) => return Err(corrupt(format_args!("its format is {format}"))),
        None => return Err(corrupt("it is empty")),
    };
    ensure!(head.is_well_formed(), Corrupt, "a record's siblings contradict its version vector");
    Ok((head, rest))
}

/// Encodes a head or a posting behind the format byte.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    bytes.push(FORMAT);
    append(bytes, value)
}

/// The reverse, for what is no head.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let rest = bytes.strip_prefix(&[FORMAT]).ok_or_else(|| corrupt("its format is unknown"))?;
    Ok(take(rest)?.0)
}

/// Encodes an object for the wire.
pub fn encode_object(object: &Object) -> Bytes {
    encode_record(object, None).into()
}

/// Encodes an object together with the actor that this store writes it with.
pub fn encode_record(object: &Object, actor: Option<Actor>) -> Vec<u8> {
    append_record(Vec::with_capacity(160 + object.body_bytes()), object, actor)
}

pub fn append_record(mut bytes: Vec<u8>, object: &Object, actor: Option<Actor>) -> Vec<u8> {
    debug_assert!(object.is_well_formed(), "what is written can be read");
    bytes.push(FORMAT);
    bytes = append(bytes, &(object, actor, object.siblings.len()));
    for sibling in &object.siblings {
        bytes = append(bytes, &sibling.body.as_ref().map(Bytes::len));
    }
    for body in object.siblings.iter().filter_map(|sibling| sibling.body.as_ref()) {
        bytes.extend_from_slice(body);
    }
    bytes
}

pub fn decode_head(bytes: &[u8]) -> Result<Object> {
    Ok(split_head(bytes)?.0)
}

pub fn decode_object(bytes: &Bytes) -> Result<Object> {
    Ok(decode_record(bytes)?.0)
}

pub fn decode_record(bytes: &Bytes) -> Result<(Object, Option<Actor>)> {
    let (mut object, rest) = split_head(bytes)?;
    let ((actor, count), mut lengths) = take::<(Option<Actor>, usize)>(rest)?;
    if count != object.siblings.len() {
        return Err(corrupt("its siblings and their values differ in number"));
    }
    let bodies = (0..count)
        .try_fold(lengths, |rest, _| take::<Option<usize>>(rest).map(|(_, rest)| rest))?;
    let mut bodies = bytes.slice(bytes.len() - bodies.len()..);
    for sibling in &mut object.siblings {
        let length: Option<usize>;
        (length, lengths) = take(lengths)?;
        if length.is_some_and(|length| length > bodies.len()) {
            return Err(corrupt("it is cut short"));
        }
        sibling.body = length.map(|length| bodies.split_to(length));
    }
    Ok((object, actor))
}

/// Encodes a value that clients hand back, with a checksum that also binds it to `subject`.
pub fn seal(value: &impl Serialize, subject: u64) -> Vec<u8> {
    with_checksum(append(vec![TOKEN], value), subject)
}

pub fn with_checksum(mut bytes: Vec<u8>, subject: u64) -> Vec<u8> {
    bytes.extend(checksum(&bytes, subject));
    bytes
}

/// The value in a sealed token, unless it is garbled or was issued for another subject.
pub fn unseal<T: DeserializeOwned>(token: &[u8], subject: u64) -> Option<T> {
    Some(take(sealed_bytes(token, subject)?).ok()?.0)
}

pub(crate) fn sealed_bytes(token: &[u8], subject: u64) -> Option<&[u8]> {
    let (bytes, sum) = token.split_last_chunk()?;
    bytes.strip_prefix(&[TOKEN]).filter(|_| *sum == checksum(bytes, subject))
}

/// A digest of a request's fixed parts, for use as the subject of its page tokens.
pub fn subject(parts: &impl Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&append(vec![TOKEN], parts))
}

/// A digest of metadata that is the same in every release: an unset property takes no part in it.
pub fn digest(value: &impl Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(value).expect("metadata has only string keys"))
}

fn checksum(bytes: &[u8], subject: u64) -> [u8; 4] {
    (xxhash_rust::xxh3::xxh3_64_with_seed(bytes, subject) as u32).to_be_bytes()
}
