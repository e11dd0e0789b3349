//! Jobs and sweeps.

use kv_core::cluster::blocker::Blocker;
use kv_core::cluster::job::{
    Counts, Cursor, Job, JobQuery, JobSpec, JobState, Progress, Spot, Sweep, Task, Update,
};
use kv_core::scans::fold::Position;

use super::mirror::{choices, enums, messages};

messages! {
    Blocker => Blocker { holder, reason, since, remedy }
    JobSpec => JobSpec {
        task, filter, start, rate_limit, reason, request_id, fingerprint, peer, is_part, directory,
        started_by, decides, hold, ledger, from, found, update,
    }
    Update => PropsUpdate { before, after, expired }
    Counts => Counts { examined, matched, changed, skipped, held, purged, bytes, bytes_sent }
    Spot => Spot { part, span, record }
    Option<Position> => Lane { next } as [next]
    Cursor => Cursor { layout, partial, part, rank, lanes }
    Progress => Progress {
        counts, cursor, rounds, covered, clean, written_since, by_bucket, holds, is_sealed,
        blockers, error, spot, recorded_as,
    }
    Job => Job { id, spec, state, updated_at, holder, lease, progress, changed_at, salt }
    JobQuery => JobQuery { id, request_id, before, active_only, limit }
    Sweep => Sweep { task, scope, sweeper, period, last, next, backlog, examined, job, caught_up }
}

choices! {
    Task in task {
        Erase { purge }, Reap {}, Repair {}, Replicate {}, Apply { sweep }, Drop {},
        SweepExpired {}, SweepTombstones {}, Transfer {}, Backup {}, Pin(it), Unpin(it),
        Prune {}, Restore {},
    }
}

enums! {
    JobState { Running, Blocked, Paused, Done, Cancelled, Failed }
}
