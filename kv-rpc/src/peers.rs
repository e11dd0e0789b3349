//! The peer clusters whose certificates are let in, and what each may send.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::cluster::peer::{ClusterId, Types};
use kv_core::cluster::peer_rights::Grant;
use serde::Deserialize;

use crate::authority::Authority;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    peers: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    cluster_id: ClusterId,
    authority: String,
    #[serde(default)]
    may_send: BTreeSet<String>,
    #[serde(default)]
    may_send_all: bool,
}

pub(crate) type Peers = BTreeMap<ClusterId, (Authority, Grant)>;

pub(crate) fn parse(text: &[u8], members: &Authority) -> Result<Peers, String> {
    let expected = "each [[peers]] table has a cluster_id, an authority and optionally may_send or may_send_all";
    let file: File = crate::from_secret_toml(text, expected)?;
    let mut peers = Peers::new();
    for (place, Entry { cluster_id, authority, may_send, may_send_all }) in (1..).zip(file.peers) {
        let authority = Authority::parse(authority.as_bytes())
            .map_err(|problem| format!("in peer {place}, {problem}"))?;
        let is_doubled = may_send_all && !may_send.is_empty();
        let grant = Grant((may_send_all || !may_send.is_empty()).then_some(Types(may_send)));
        let problem = if cluster_id.is_empty() {
            "has an empty cluster_id"
        } else if is_doubled {
            "has both may_send and may_send_all"
        } else if authority.overlaps(members) {
            "has an authority that is also in tls.cluster_ca, which would make it a member"
        } else if peers.insert(cluster_id, (authority, grant)).is_some() {
            "repeats an earlier cluster_id; one authority may have several certificates"
        } else {
            continue;
        };
        return Err(format!("peer {place} {problem}"));
    }
    Ok(peers)
}
