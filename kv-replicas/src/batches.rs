//! Batch calls to one vnode.

use std::collections::BTreeMap;

use futures::FutureExt;
use kv_core::{Address, Name, Reason, Result, Stamp, View, ensure};
use prost::Message;
use proto::internal::aae_client::AaeClient;
use proto::internal::vnode_client::VnodeClient;
use proto::internal::{
    AdvanceRequest, AdvanceResponse, Outcome, PipeRequest, Read, ReadRequest, WriteRequest,
    WriteResponse, pipe_request, pipe_response,
};
use tonic::{Response, Status};

use crate::pipe::Pipe;
use crate::replicas::{CALL_LIMIT, Replicas};
use kv_rpc::{Link, unlimited};

/// A request or reply takes no further item once it is this large.
pub const BATCH_BYTES: usize = 4 << 20;

fn mismatched() -> kv_core::Error {
    Reason::Internal.because("a vnode answered another kind of request")
}

impl Replicas<'_> {
    pub async fn vnode<T, F>(
        self,
        name: &Name,
        call: impl FnOnce(VnodeClient<Link>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.node.call(name, CALL_LIMIT, |link| call(unlimited!(VnodeClient::new(link)))).await
    }

    /// Calls the AAE service that belongs to a storage node.
    pub async fn aae<T, F>(self, node: &Name, call: impl FnOnce(AaeClient<Link>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let view = self.node.view();
        let off = || kv_core::Reason::AaeOff.because(format!("{node} runs no AAE"));
        let member = view.topology.aae_of(node).ok_or_else(off)?;
        self.node.call(member, CALL_LIMIT, |link| call(unlimited!(AaeClient::new(link)))).await
    }

    /// Takes the cheapest way to a store: none if it is this process's, or else a lane's stream.
    async fn exchange(
        self,
        name: &Name,
        request: pipe_request::Kind,
        pipe: Option<&mut Pipe>,
    ) -> Result<pipe_response::Kind> {
        use pipe_response::Kind;
        let own = self.node.own_store.get().filter(|_| *name == self.node.name);
        let answer = match (own, pipe, request) {
            (Some(store), _, request) => {
                let answer =
                    |_| store(PipeRequest { kind: Some(request) }).map(Response::new).map(Ok);
                self.node.call(name, CALL_LIMIT, answer).await?.kind.ok_or_else(mismatched)?
            }
            (_, Some(pipe), request) => pipe.call(self.node, name, request).await?,
            (.., pipe_request::Kind::Read(read)) => Kind::Read(
                self.vnode(name, |mut vnode| async move { vnode.read(read).await }).await?,
            ),
            (.., pipe_request::Kind::Write(write)) => Kind::Write(
                self.vnode(name, |mut vnode| async move { vnode.write(write).await }).await?,
            ),
        };
        match answer {
            Kind::Error(error) => Err(error.into()),
            answer => Ok(answer),
        }
    }

    /// One call, which answers the first few reads at least.
    pub(crate) async fn read_some(
        self,
        name: &Name,
        mut request: ReadRequest,
        pipe: Option<&mut Pipe>,
    ) -> Result<Vec<Outcome>> {
        request.rules_version = self.node.view().rules_version();
        let request = pipe_request::Kind::Read(request);
        let pipe_response::Kind::Read(response) = self.exchange(name, request, pipe).await? else {
            return Err(mismatched());
        };
        ensure!(!response.outcomes.is_empty(), Internal, "{name} answered no read");
        // What was read must not be shown by older rules or owners than the replica's.
        self.node.view_from(response.rules_version).await?;
        Ok(response.outcomes)
    }

    /// One outcome for each read. With `inspect`, a store that is being refilled answers too.
    pub async fn read_all(
        self,
        name: &Name,
        reads: &[Read],
        inspect: bool,
    ) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::with_capacity(reads.len());
        while outcomes.len() < reads.len() {
            let reads = reads[outcomes.len()..].to_vec();
            outcomes.extend(
                self.read_some(
                    name,
                    ReadRequest { reads, inspect, ..ReadRequest::default() },
                    None,
                )
                .await?,
            );
        }
        Ok(outcomes)
    }

    /// One call, which takes the first few writes at least.
    pub(crate) async fn write_some(
        self,
        name: &Name,
        mut request: WriteRequest,
        pipe: Option<&mut Pipe>,
    ) -> Result<WriteResponse> {
        let mut bytes = 0;
        request.writes.retain(|write| {
            let has_room = bytes < BATCH_BYTES;
            bytes += write.encoded_len();
            has_room
        });
        let is_empty = request.writes.is_empty();
        let request = pipe_request::Kind::Write(request);
        let pipe_response::Kind::Write(response) = self.exchange(name, request, pipe).await? else {
            return Err(mismatched());
        };
        ensure!(is_empty || !response.outcomes.is_empty(), Internal, "{name} answered no write");
        // Nor may a write be acknowledged by older owners than the replica's.
        let learnt = self.node.view_from(response.layout).await;
        learnt.map_err(|error| Reason::NoAnswer.because(error.message))?;
        Ok(response)
    }

    /// One outcome for each write, in as many calls as their size takes.
    pub async fn write_all(self, name: &Name, mut request: WriteRequest) -> Result<WriteResponse> {
        let writes = std::mem::take(&mut request.writes);
        let (mut outcomes, mut epoch) = (Vec::with_capacity(writes.len()), None);
        loop {
            let rest =
                WriteRequest { writes: writes[outcomes.len()..].to_vec(), ..request.clone() };
            let response = self.write_some(name, rest, None).await?;
            let restarted =
                epoch.replace(response.epoch).is_some_and(|epoch| epoch != response.epoch);
            ensure!(!restarted, Conflict, "{name} restarted in the middle of a batch");
            outcomes.extend(response.outcomes);
            if outcomes.len() >= writes.len() {
                return Ok(WriteResponse { outcomes, ..response });
            }
        }
    }

    /// Moves the hybrid clock of every storing node past a time, and gives their answers.
    pub async fn advance_clocks(
        self,
        view: &View,
        past: Stamp,
    ) -> BTreeMap<Name, Result<AdvanceResponse>> {
        let ask = async |name: &Name| {
            let request = AdvanceRequest { past: past.0 };
            let answer = self.vnode(name, |mut vnode| async move { vnode.advance(request).await });
            (name.clone(), answer.await)
        };
        let asks: Vec<_> = view.topology.storage_nodes().map(ask).collect();
        futures::future::join_all(asks).await.into_iter().collect()
    }
}

/// For each store that takes writes for some of the addresses, their indexes.
pub fn by_holder<'a>(
    view: &View,
    addresses: impl Iterator<Item = &'a Address>,
) -> Result<BTreeMap<Name, Vec<usize>>> {
    by_node(addresses, |address| view.holders(address))
}

pub(crate) fn by_node<'a, 'n, N: IntoIterator<Item = &'n Name>>(
    addresses: impl Iterator<Item = &'a Address>,
    nodes: impl Fn(&Address) -> Result<N>,
) -> Result<BTreeMap<Name, Vec<usize>>> {
    let mut shares = BTreeMap::<_, Vec<_>>::new();
    for (index, address) in addresses.enumerate() {
        for node in nodes(address)? {
            shares.entry(node.clone()).or_default().push(index);
        }
    }
    Ok(shares)
}
