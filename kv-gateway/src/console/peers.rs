//! The linked clusters, and the page of each.

use bytesize::ByteSize;
use kv_core::base::shell::last_argument;
use kv_core::{Reason, Result};
use maud::{Markup, html};
use proto::v1;

use super::frame::Content;
use super::page::Page;
use super::text::{commands, facts, name, plain, section, state, table};

fn backlog(peer: &v1::Peer) -> Markup {
    html! { @if peer.sending { (ByteSize(peer.backlog_bytes)) } }
}

impl Page<'_> {
    pub fn peer_table(&self) -> Markup {
        let row = |peer: &v1::Peer| {
            [
                self.holder(&peer.name),
                state(peer.state()),
                plain(peer.direction()),
                plain(peer.lag_text()),
                backlog(peer),
            ]
        };
        let header = ["Peer", "State", "Direction", "Lag to it", "Backlog to it"];
        table(header, self.status.peers.iter().map(row), "This cluster has no peers.")
    }

    pub fn peers(&self) -> Content {
        Content::new("Peers", html! { section #peers { (self.peer_table()) } })
    }

    pub fn peer(&self) -> Result<Content> {
        let peer = self.status.peers.iter().find(|peer| peer.cluster_id == self.parameter("id"));
        let peer =
            peer.ok_or_else(|| Reason::UnknownPeer.because("this cluster has no such peer"))?;
        let received =
            self.view.topology.peers.get(&peer.cluster_id).and_then(|it| it.receives.as_ref());
        let received = received.map(|types| match types.is_all() {
            true => "all".to_owned(),
            false => Vec::from_iter(types.0.iter().cloned()).join(","),
        });
        let about = facts([
            ("State", state(peer.state())),
            ("Direction", plain(peer.direction())),
            ("Types sent", name(&peer.types())),
            ("Types received", name(&received.unwrap_or_default())),
            (
                "Lag to it",
                html! {
                    (peer.lag_text())
                    @if !peer.sending { "; the sender's console has it" }
                    @else if peer.lag.is_none() { ", while a storage node here is down" }
                },
            ),
            ("Backlog to it", backlog(peer)),
            ("Addresses", name(&peer.addresses.join(", "))),
            ("Cluster id", plain(&peer.cluster_id)),
        ]);
        let possible = [
            ("Pause", "pause", peer.sending && !peer.paused),
            ("Resume", "resume", peer.paused),
            ("Compare", "sync", peer.sending),
            ("Preview its removal", "remove --validate-only", true),
        ];
        let possible = possible.into_iter().filter(|(.., is_possible)| *is_possible);
        let body = html! {
            @if !peer.blockers.is_empty() { (section("blockers", "Blockers", self.blockers(&peer.blockers))) }
            section #peer { (about) }
            (commands(possible.map(|(what, verb, _)| (what, format!("peer {verb} {}", last_argument(&peer.name))))))
        };
        Ok(Content::new(format!("Peer {}", peer.label), body))
    }
}
