//! Scalars and collections.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kv_core::cluster::audit::{Event, Link};
use kv_core::cluster::place::Place;
use kv_core::policy::bucket_type::{BucketType, ByBucket, TypeRecord};
use kv_core::policy::props::Props;
use kv_core::records::index::Term;
use kv_core::{Name, Reason, Result, Stamp};

use super::mirror::{Wire, as_field};
use crate::{internal, time, v1};

fn out_of_range<E>(_: E) -> kv_core::Error {
    Reason::Corrupt.because("a message has a value that is out of range")
}

macro_rules! values {
    ($($core:ty => $wire:ty: |$value:ident| $to:expr, $from:expr;)*) => {$(
        impl Wire<$wire> for $core {
            fn to_wire(&self) -> $wire {
                let $value = self;
                $to
            }

            fn from_wire($value: $wire) -> Result<Self> {
                $from
            }
        }
    )*};
}

values! {
    bool => bool: |it| *it, Ok(it);
    u8 => u32: |it| u32::from(*it), it.try_into().map_err(out_of_range);
    u16 => u32: |it| u32::from(*it), it.try_into().map_err(out_of_range);
    u32 => u32: |it| *it, Ok(it);
    u64 => u64: |it| *it, Ok(it);
    usize => u64: |it| *it as u64, it.try_into().map_err(out_of_range);
    String => String: |it| it.clone(), Ok(it);
    Name => String: |it| it.to_string(), Ok(it.into());
    Place => String: |it| it.to_string(), it.parse();
    Vec<u8> => Bytes: |it| it.clone().into(), Ok(it.into());
    Stamp => i64: |it| it.0, Ok(Stamp(it));
    Duration => prost_types::Duration: |it| time::from_duration(*it), it.try_into().map_err(out_of_range);
    Term => v1::Term: |it| it.clone().into(), it.try_into();
    Event => v1::AuditEvent: |it| it.clone().into(), it.try_into();
    Link => v1::AuditLink: |it| it.clone().into(), Ok(it.into());
    Props => v1::Props: |it| it.into(), it.try_into();
    BucketType => internal::BucketType: |it| it.record.to_wire(), TypeRecord::from_wire(it).map(Into::into);
}

as_field!(Duration => prost_types::Duration);
as_field!(Link => v1::AuditLink);
as_field!(Term => v1::Term);
as_field!(Props => v1::Props);
as_field!(BucketType => internal::BucketType);

macro_rules! containers {
    ($([$($bounds:tt)*] $core:ty => $wire:ty: |$value:ident| $to:expr, $from:expr;)*) => {$(
        impl<T: Wire<M>, M, $($bounds)*> Wire<$wire> for $core {
            fn to_wire(&self) -> $wire {
                let $value = self;
                $to
            }

            fn from_wire($value: $wire) -> Result<Self> {
                $from
            }
        }
    )*};
}

containers! {
    [] Box<T> => M: |it| T::to_wire(it), T::from_wire(it).map(Self::new);
    [] Arc<T> => M: |it| T::to_wire(it), T::from_wire(it).map(Self::new);
    [] Option<T> => Option<M>: |it| it.as_ref().map(T::to_wire), it.map(T::from_wire).transpose();
    [] Vec<T> => Vec<M>: |it| each_to_wire(it), it.into_iter().map(T::from_wire).collect();
    [] VecDeque<T> => Vec<M>: |it| each_to_wire(it), it.into_iter().map(T::from_wire).collect();
    [const N: usize] [T; N] => Vec<M>: |it| each_to_wire(it), Vec::<T>::from_wire(it)?.try_into().map_err(out_of_range);
}

fn each_to_wire<'a, T: Wire<M> + 'a, M>(items: impl IntoIterator<Item = &'a T>) -> Vec<M> {
    items.into_iter().map(T::to_wire).collect()
}

impl<T: Wire<M> + Ord, M> Wire<Vec<M>> for BTreeSet<T> {
    fn to_wire(&self) -> Vec<M> {
        each_to_wire(self)
    }

    fn from_wire(items: Vec<M>) -> Result<Self> {
        items.into_iter().map(T::from_wire).collect()
    }
}

impl<K: Wire<L> + Ord, L: Ord, T: Wire<M>, M> Wire<BTreeMap<L, M>> for BTreeMap<K, T> {
    fn to_wire(&self) -> BTreeMap<L, M> {
        self.iter().map(|(key, value)| (key.to_wire(), value.to_wire())).collect()
    }

    fn from_wire(entries: BTreeMap<L, M>) -> Result<Self> {
        entries
            .into_iter()
            .map(|(key, value)| Ok((K::from_wire(key)?, T::from_wire(value)?)))
            .collect()
    }
}

impl<T: Wire<M>, M> Wire<BTreeMap<String, M>> for ByBucket<T> {
    fn to_wire(&self) -> BTreeMap<String, M> {
        self.iter().map(|(name, value)| (name.to_string(), value.to_wire())).collect()
    }

    fn from_wire(entries: BTreeMap<String, M>) -> Result<Self> {
        entries.into_iter().map(|(name, value)| Ok((name.into(), T::from_wire(value)?))).collect()
    }
}
