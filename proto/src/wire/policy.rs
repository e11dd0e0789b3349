//! Types, buckets and their rules.

use std::collections::BTreeSet;

use kv_core::policy::bucket_type::{Level, TypeRecord};
use kv_core::policy::catalog::{Catalog, Change, Edit};
use kv_core::policy::expiry::{Cut, Cuts};
use kv_core::policy::journal::{Journal, Step};
use kv_core::policy::scope::Scope;

use super::mirror::{choices, messages};

messages! {
    Scope => Scope { bucket_type, bucket, except, only }
    Cut => Cut { written_before, modified_before }
    Cuts => Cuts { cuts } as [Self(cuts)]
    Level => Level { props, cuts, changed }
    TypeRecord => BucketType { own, buckets, follows }
    Catalog => Catalog { types }
    Change => Change { bucket_type, bucket, edit }
    Step => Step { after, version, change, at }
    Journal => Journal { steps } as [Self(steps)]
    BTreeSet<String> => Names { names } as [names]
}

choices! {
    Edit in edit { Create(it), Update { set, reset }, Drop {} }
}
