//! What peer clusters ask of each other.

use kv_core::Result;
use kv_core::cluster::job::Job;
use kv_core::cluster::peer_calls::{Call, Delivered, Standing, Synced, Trees, Vouched};
use kv_core::policy::catalog::Catalog;

use super::mirror::{Wire, choices, messages};
use crate::internal::PeerResponse;

messages! {
    Standing => Standing {
        id, topology, peers, removed, digests, has_aae, links, settled, shared, delivered,
        blockers, placing, pinning_since,
    }
    Delivered => Delivered { changed, stale, differing }
    Vouched => Vouched { answers, contradicted }
    Synced => Synced { differences, repaired }
}

choices! {
    Trees in trees { Cached {}, Range(it) }
    Call in call {
        Standing {}, Catalog {}, Count(it), Receive { addresses, types }, Share { name, theirs },
        Deliver { digests }, Vouch {}, CommitFence { topology, fence, answers, among },
        Reap { fence, among }, StartJob(it), Job(it), Hashes { trees, branches, segments },
        Heads { trees, segments, from, limit }, Remember { purges },
    }
}

/// What each kind of answer is, as a whole response.
macro_rules! answers {
    ($($core:ty => $field:ident,)*) => {$(
        impl Wire<PeerResponse> for $core {
            fn to_wire(&self) -> PeerResponse {
                PeerResponse { $field: self.to_wire(), ..PeerResponse::default() }
            }

            fn from_wire(response: PeerResponse) -> Result<Self> {
                Self::from_wire(response.$field)
            }
        }
    )*};
}

answers! {
    Standing => standing,
    Catalog => catalog,
    u64 => number,
    Delivered => delivered,
    Vouched => vouched,
    Option<Job> => job,
}

impl Wire<PeerResponse> for () {
    fn to_wire(&self) -> PeerResponse {
        PeerResponse::default()
    }

    fn from_wire(_: PeerResponse) -> Result<Self> {
        Ok(())
    }
}
