//! Types, buckets and their rules.

use std::collections::BTreeSet;

use kv_core::Stamp;
use kv_core::policy::bucket_type::{Level, TypeRecord};
use kv_core::policy::catalog::{Catalog, Change, Edit};
use kv_core::policy::expiry::{Cut, Cuts};
use kv_core::policy::holds::{Hold, HoldEdit, HoldSet, Phase as HoldPhase};
use kv_core::policy::journal::{Journal, Step};
use kv_core::policy::scope::Scope;
use kv_core::policy::window::{Decision, Shortening, Ticket, Window, WindowLog};
use kv_core::records::pins::HoldId;

use super::mirror::{choices, enums, messages};

messages! {
    Scope => Scope { bucket_type, bucket, except, only }
    Cut => Cut { written_from, written_before, modified_before }
    Cuts => Cuts { cuts } as [Self(cuts)]
    Ticket => Ticket { origin, job }
    Shortening => Shortening { old_ttl, new_ttl, old_props }
    Window => Window { ticket, is_of_type, until, cut, shortening }
    (Stamp, Ticket) => FinalWindow { until, ticket } as [(until, ticket)]
    WindowLog => WindowLog { opened, finals }
    (u64, Decision) => Decides { job, decision } as [(job, decision)]
    Level => Level { props, cuts, changed, windows }
    TypeRecord => BucketType { own, buckets, follows, log, holds, life }
    HoldId => HoldId { placed_at, origin }
    Hold => Hold { id, name, filter, reason, placed_by, phase, since }
    HoldSet => HoldSet { holds, met }
    Catalog => Catalog { types, feeds }
    Change => Change { bucket_type, bucket, edit }
    Step => Step { after, version, change, at, ticket }
    Journal => Journal { steps } as [Self(steps)]
    BTreeSet<String> => Names { names } as [names]
}

choices! {
    Edit in edit {
        Create(it), Update { set, reset }, Drop {}, Decide { ticket, decision }, Hold(it), Delete {},
    }
    HoldEdit in hold_edit { Place(it), Release(it), Settle { hold, since } }
    HoldPhase in hold_phase { Placing {}, Pinned(it), Releasing {} }
}

enums! {
    Decision { Undo, Finalize, Lapse }
}
