//! openraft's messages as protobuf, and back.

use kv_core::control::State;
use kv_core::{Reason, Result};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, VoteRequest, VoteResponse};
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotOf, VoteOf};
use openraft::{BasicNode, EntryPayload, Membership, Snapshot, SnapshotMeta, StoredMembership};
use proto::internal::append_response::{Kind as Appended, Partial};
use proto::internal::log_entry::Kind as Payload;
use proto::internal::raft_group::Voters;
use proto::internal::{self, Ballot, Done, LogEntry, LogId, RaftGroup};
use proto::{Wire, unknown};

use crate::types::Types;

pub fn ballot(vote: VoteOf<Types>) -> Ballot {
    Ballot { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
}

pub fn vote(ballot: Option<Ballot>) -> VoteOf<Types> {
    let Ballot { term, leader, committed } = ballot.unwrap_or_default();
    VoteOf::<Types> { leader_id: LeaderId { term, node_id: leader }, committed }
}

fn put_id(id: LogIdOf<Types>) -> LogId {
    LogId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

fn take_id(LogId { term, leader, index }: LogId) -> LogIdOf<Types> {
    LogIdOf::<Types> { leader_id: LeaderId { term, node_id: leader }, index }
}

fn put_group(group: &Membership<u64, BasicNode>) -> RaftGroup {
    RaftGroup {
        voters: group.get_joint_config().iter().map(|ids| Voters { ids: ids.to_wire() }).collect(),
        members: group.nodes().map(|(id, node)| (*id, node.addr.clone())).collect(),
    }
}

fn take_group(RaftGroup { voters, members }: RaftGroup) -> Result<Membership<u64, BasicNode>> {
    let voters = voters.into_iter().map(|voters| voters.ids.into_iter().collect()).collect();
    let members = members.into_iter().map(|(id, addr)| (id, BasicNode { addr }));
    Membership::new(voters, std::collections::BTreeMap::from_iter(members))
        .map_err(|error| Reason::Corrupt.because(format!("a Raft group is unsound: {error}")))
}

fn put_entry(entry: &EntryOf<Types>) -> LogEntry {
    let kind = match &entry.payload {
        EntryPayload::Blank => Payload::Blank(Done {}),
        EntryPayload::Normal(proposal) => Payload::Proposal(proposal.to_wire()),
        EntryPayload::Membership(group) => Payload::Group(put_group(group)),
    };
    LogEntry { id: Some(put_id(entry.log_id)), kind: Some(kind) }
}

fn take_entry(entry: LogEntry) -> Result<EntryOf<Types>> {
    let payload = match entry.kind.ok_or_else(|| unknown("log entry"))? {
        Payload::Blank(_) => EntryPayload::Blank,
        Payload::Proposal(proposal) => EntryPayload::Normal(Wire::from_wire(proposal)?),
        Payload::Group(group) => EntryPayload::Membership(take_group(group)?),
    };
    Ok(EntryOf::<Types> { log_id: take_id(entry.id.unwrap_or_default()), payload })
}

pub fn put_append(target: u64, request: &AppendEntriesRequest<Types>) -> internal::AppendRequest {
    internal::AppendRequest {
        target,
        vote: Some(ballot(request.vote)),
        previous: request.prev_log_id.map(put_id),
        entries: request.entries.iter().map(put_entry).collect(),
        committed: request.leader_commit.map(put_id),
    }
}

pub fn take_append(request: internal::AppendRequest) -> Result<AppendEntriesRequest<Types>> {
    Ok(AppendEntriesRequest {
        vote: vote(request.vote),
        prev_log_id: request.previous.map(take_id),
        entries: request.entries.into_iter().map(take_entry).collect::<Result<_>>()?,
        leader_commit: request.committed.map(take_id),
    })
}

pub fn put_appended(response: AppendEntriesResponse<Types>) -> internal::AppendResponse {
    let kind = match response {
        AppendEntriesResponse::Success => Appended::Success(Done {}),
        AppendEntriesResponse::PartialSuccess(id) => {
            Appended::Partial(Partial { matching: id.map(put_id) })
        }
        AppendEntriesResponse::Conflict => Appended::Conflict(Done {}),
        AppendEntriesResponse::HigherVote(vote) => Appended::HigherVote(ballot(vote)),
    };
    internal::AppendResponse { kind: Some(kind) }
}

pub fn take_appended(response: internal::AppendResponse) -> Result<AppendEntriesResponse<Types>> {
    Ok(match response.kind.ok_or_else(|| unknown("answer to an append"))? {
        Appended::Success(_) => AppendEntriesResponse::Success,
        Appended::Partial(Partial { matching }) => {
            AppendEntriesResponse::PartialSuccess(matching.map(take_id))
        }
        Appended::Conflict(_) => AppendEntriesResponse::Conflict,
        Appended::HigherVote(ballot) => AppendEntriesResponse::HigherVote(vote(Some(ballot))),
    })
}

pub fn put_vote(target: u64, request: &VoteRequest<Types>) -> internal::VoteRequest {
    internal::VoteRequest {
        target,
        vote: Some(ballot(request.vote)),
        last: request.last_log_id.map(put_id),
        is_handover: request.leadership_transfer,
    }
}

pub fn take_vote(request: internal::VoteRequest) -> VoteRequest<Types> {
    VoteRequest {
        vote: vote(request.vote),
        last_log_id: request.last.map(take_id),
        leadership_transfer: request.is_handover,
    }
}

pub fn put_voted(response: VoteResponse<Types>) -> internal::VoteResponse {
    let (granted, last) = (response.vote_granted, response.last_log_id.map(put_id));
    internal::VoteResponse { vote: Some(ballot(response.vote)), granted, last }
}

pub fn take_voted(response: internal::VoteResponse) -> VoteResponse<Types> {
    let (vote_granted, last_log_id) = (response.granted, response.last.map(take_id));
    VoteResponse { vote: vote(response.vote), vote_granted, last_log_id }
}

pub fn put_snapshot(
    target: u64,
    vote: VoteOf<Types>,
    Snapshot { meta, snapshot }: &SnapshotOf<Types, State>,
) -> internal::SnapshotRequest {
    internal::SnapshotRequest {
        target,
        vote: Some(ballot(vote)),
        last: meta.last_log_id.map(put_id),
        group_since: meta.last_membership.log_id().map(put_id),
        group: Some(put_group(meta.last_membership.membership())),
        state: snapshot.to_wire(),
    }
}

pub fn take_snapshot(request: internal::SnapshotRequest) -> Result<SnapshotOf<Types, State>> {
    let group = take_group(request.group.unwrap_or_default())?;
    let last_membership = StoredMembership::new(request.group_since.map(take_id), group);
    let meta = SnapshotMeta { last_log_id: request.last.map(take_id), last_membership };
    Ok(Snapshot { meta, snapshot: State::from_wire(request.state)? })
}
