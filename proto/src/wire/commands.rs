//! The control plane's commands and its state.

use std::time::Duration;

use kv_core::base::signing::SigningKey;
use kv_core::cluster::audit::{Event, Page, Query, Span};
use kv_core::cluster::job::JobSpec;
use kv_core::cluster::peer::PeerChange;
use kv_core::cluster::plan::Plan;
use kv_core::control::{
    Applied, Asked, CatalogChange, Command, Counted, Founding, IfRestored, Opening, Proposal,
    State, Steer, StoreVerdict, Swept, Tick, Trail,
};
use kv_core::policy::scope::Scope;
use kv_core::replication::reap::Marks;

use super::mirror::{choices, enums, messages};

messages! {
    Founding => Founding { cluster_id, ring_size, max_clock_offset, members, store_ids, restored }
    (Scope, Duration) => ConfirmedTtl { scope, ttl } as [(scope, ttl)]
    CatalogChange => CatalogChange { change, at, confirmed, job, counted, is_undoable }
    Counted => Counted { objects, held, is_whole }
    (Option<Plan>, JobSpec) => PlanCommit { plan, spec } as [(plan, spec)]
    (u64, Marks) => StoreMarks { epoch, marks } as [(epoch, marks)]
    Tick => Tick { agreed, marks, applied, voters, spread, rewind_version }
    Opening => Opening { node, id, epoch, durable, if_restored }
    Asked => Asked { by, at }
    Proposal => Proposal { id, command, asked }
    (u64, Applied) => Recent { id, applied } as [(id, applied)]
    SigningKey => SigningKey { seed }
    Span => Span { start, end }
    Swept => Swept { expired, reaped }
    Trail => Trail { span, day, swept }
    Vec<Event> => Events { events } as [events]
    Query => EventQuery { after, limit, from, before, actor, kind, bucket_type, bucket }
    Page => EventPage { span, events, next }
    State => State { view, ended_jobs, recent, signing_key, trail, register, purges }
}

choices! {
    PeerChange in peer_change {
        Send { id, name, addresses, types, at }, Receive { id, addresses, types, at },
        Pause { id, paused }, Remove(it), Learn(it), Adopt { name, theirs, at },
        Follow { name, theirs, at },
    }
    Command in command {
        Form(it), Register { name, member }, Forget(it), CommitPlan(it),
        AdvanceTransfer { topology, answers }, Tick(it), Rewind(it), OpenStore(it),
        StoreFilled { node, epoch }, CommitFence { topology, fence, answers, among },
        ConfirmFence { fence, among }, ChangeBackups(it), ChangeCatalog(it),
        ChangeFeeds(it), ChangePeers(it), StartJob(it), ClaimJob { id, lease, holder },
        SaveJob { id, lease, state, progress, at }, SteerJob { id, steer, at }, AdoptKey(it),
        Record(it), TrimTrail(it),
    }
    Applied in applied { Done {}, Job(it), Store(it) }
}

enums! {
    IfRestored { Wait, Keep, Discard }
    StoreVerdict { Serve, SetAside, Stranded }
    Steer { Pause, Resume, Cancel }
}
