//! Backups and ledgers.

use std::collections::BTreeSet;

use kv_core::cluster::backup::{Known, Legacy, Part, Register, Seed, Stored, TrailCopy};
use kv_core::cluster::errand::{Errand, Findings};
use kv_core::cluster::place::{Place, WhichLedger};
use kv_core::cluster::purges::Purge;
use kv_core::cluster::rewind::Rewound;
use kv_core::cluster::schedule::Schedule;
use kv_core::control::BackupChange;
use kv_core::replication::write::Restored;

use super::mirror::{choices, messages};

messages! {
    Stored => Stored { home, name, tag }
    Part => Part { n_val, partition, listing, objects, bytes, bytes_sent }
    TrailCopy => TrailCopy { span, files }
    Known => Known { id, lineage, place, ledger, began, purges, is_whole, rewound }
    Register => BackupRegister { lineage, ledgers, backups, purges }
    Schedule => Schedule { repository, every, keep }
    Purge => Purge {
        cluster, job, number, start, salt, filter, prefix_bytes, holds, is_of_all_types, rewound,
        found,
    }
    Rewound => Rewound { version, to }
    Legacy => Legacy { register, purges, kin }
    Seed => Seed { id, ring, catalog, audit, legacy }
    BTreeSet<Place> => Places { places } as [places]
    Findings => Findings { part, trail, has_ledger, places, counts, next }
    Restored => Restored { first_written, last_purge, is_from_a_backup }
}

choices! {
    WhichLedger in which_ledger { Own {}, At(it), Without {} }
    BackupChange in backup_change {
        Begin { backup, first_purge }, Complete(it), Gone(it), Forget { ledger, reason },
        Record { job, has_met_holds }, Found { job, keys }, Remember { purges },
    }
    Errand in errand {
        Claim { job, first_purge }, Write { job, n_val, partition }, WriteTrail(it),
        Finish { job, parts, trail }, Record(it), Prune(it), Open { source, ledger, scope },
        Verify { source, ledger }, Restore { job, from, keys },
    }
}
