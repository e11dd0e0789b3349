//! The folds that stream keys. A page is read only when the client has taken the one before, and
//! each carries the token that resumes after it.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use kv_cluster::Node;
use kv_core::base::limits;
use kv_core::layout::ring::Partition;
use kv_core::layout::tree;
use kv_core::policy::filter::Filter;
use kv_core::policy::scope::Scope;
use kv_core::records::encoding;
use kv_core::scans::fold::{Fold, Output, Page, Position, Select};
use kv_core::{Address, Object, Reason, Result, Stamp, View, ensure};
use kv_replicas::HasReplicas;
use kv_replicas::coverage::Exclusions;
use kv_replicas::trees::{ClusterTree, TreeSource};
use prost::Message;
use proto::page::{self, Tokens};
use proto::v1;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::Gateway;

pub type KeyStream<T> = BoxStream<'static, Result<T, tonic::Status>>;

/// A message goes out when this much has been read, even if little has matched.
const EXAMINED_PER_MESSAGE: u64 = 100_000;
/// The page that fills a message may itself be [`limits::PAGE_BYTES`] long.
const MESSAGE_BYTES: usize = limits::PAGE_BYTES / 2;

/// The shape that all four responses have, filled from several pages.
#[derive(Default)]
pub struct Keys {
    keys: Vec<v1::KeyInfo>,
    examined: u64,
    next_page_token: String,
    bytes: usize,
}

impl Keys {
    fn add(&mut self, heads: &[(Address, Object)], view: &View, now: Stamp) -> Result<()> {
        for (address, head) in heads {
            let info = v1::KeyInfo::of(address, head, view.catalog.rules_at(address)?, now);
            self.bytes += info.encoded_len();
            self.keys.push(info);
        }
        Ok(())
    }

    fn is_full(&self, size: usize) -> bool {
        self.keys.len() >= size
            || self.bytes >= MESSAGE_BYTES
            || self.examined >= EXAMINED_PER_MESSAGE
    }
}

macro_rules! from_keys {
    ($($response:ident),*) => {$(
        impl From<Keys> for v1::$response {
            fn from(Keys { keys, examined, next_page_token, .. }: Keys) -> Self {
                Self { keys, examined, next_page_token }
            }
        }
    )*};
}

from_keys!(FindTombsResponse, FetchClocksRangeResponse, FetchClocksNvalResponse);

impl From<Keys> for v1::FindKeysResponse {
    fn from(Keys { mut keys, examined, next_page_token, .. }: Keys) -> Self {
        keys.iter_mut().for_each(|key| key.context.clear());
        Self { keys, examined, next_page_token }
    }
}

/// Streams what `next` gives for each cursor in turn.
fn paged<C, F, T>(first: C, tokens: Tokens, next: impl Fn(C) -> F + Send + 'static) -> KeyStream<T>
where
    C: Serialize + Send + 'static,
    F: Future<Output = Result<(Keys, Option<C>)>> + Send + 'static,
    T: From<Keys>,
{
    let step = move |cursor: Option<C>| {
        // In a task, since a page that waited for its reader would keep its turn at the store.
        let page = cursor.map(|cursor| AbortOnDropHandle::new(tokio::spawn(next(cursor))));
        async move {
            let Some(page) = page else { return Ok(None) };
            let (keys, cursor) =
                page.await.map_err(|error| Reason::Internal.because(error.to_string()))??;
            Ok(Some((
                Keys { next_page_token: tokens.issue(cursor.as_ref()), ..keys }.into(),
                cursor,
            )))
        }
    };
    stream::try_unfold(Some(first), step).map_err(proto::to_status).boxed()
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct RangeCursor {
    /// When the fold began, which an age counts back from.
    began: Stamp,
    /// A digest of the scope's parts, which `step` refers to.
    layout: u64,
    /// Counts through every partition of every part for every selection.
    step: usize,
    position: Option<Position>,
}

struct RangeFold {
    node: Arc<Node>,
    filter: Filter,
    selects: Vec<Select>,
    parts: Vec<Scope>,
    size: usize,
    behind: Exclusions,
}

impl RangeFold {
    async fn next(self: Arc<Self>, mut cursor: RangeCursor) -> Result<(Keys, Option<RangeCursor>)> {
        let ((view, now), mut keys) = (self.node.serving()?, Keys::default());
        let partitions = usize::from(view.ring().size());
        while let Some(select) = self.selects.get(cursor.step / partitions / self.parts.len()) {
            if keys.is_full(self.size) {
                return Ok((keys, Some(cursor)));
            }
            let partition = (cursor.step % partitions) as Partition;
            if self.filter.touches(partition, view.ring()) {
                let scope = self.parts[cursor.step / partitions % self.parts.len()].clone();
                let (filter, output) = (
                    Filter { scope, ..self.filter.clone() },
                    Output::Heads(self.size - keys.keys.len()),
                );
                let fold = Fold { filter, select: select.clone(), output, now };
                let page = self.read(&view, &fold, partition, cursor.position.as_ref()).await?;
                keys.examined += page.examined;
                keys.add(&page.heads, &view, now)?;
                cursor.position = page.next;
            }
            cursor.step += usize::from(cursor.position.is_none());
        }
        Ok((keys, None))
    }

    async fn read(
        &self,
        view: &View,
        fold: &Fold,
        partition: Partition,
        from: Option<&Position>,
    ) -> Result<Page> {
        let (n_val, mut failures) =
            (view.catalog.rules_in(&fold.filter.scope)?.props.n_val, self.behind.clone());
        loop {
            let store =
                self.node.replicas().cover_one(&self.node.view(), n_val, partition, &failures)?;
            match self.node.replicas().fold_page(&store, fold, &[partition], from).await {
                Ok(page) => return Ok(page),
                Err(error) => failures.add(store, error),
            }
        }
    }
}

impl Gateway {
    pub(crate) async fn range_stream<T: From<Keys>>(
        &self,
        filter: Option<v1::Filter>,
        selects: Vec<Select>,
        page_size: u32,
        token: &str,
    ) -> Result<KeyStream<T>> {
        let (view, now) = self.node.serving()?;
        crate::tokens::check_type(filter.as_ref().map(|filter| &*filter.bucket_type))?;
        let tokens = Tokens::of(&(filter.as_ref().map(Message::encode_to_vec), &selects));
        let resumed: Option<RangeCursor> = tokens.read(token)?;
        let began = resumed.as_ref().map_or(now, |cursor| cursor.began);
        let filter = v1::Filter::resolve(filter, began)?;
        let parts = view.catalog.parts(&filter.scope)?;
        let layout = encoding::subject(&parts);
        let cursor = resumed.unwrap_or(RangeCursor { began, layout, ..RangeCursor::default() });
        ensure!(
            cursor.layout == layout,
            Conflict,
            "the type's buckets were reconfigured; start the fold again"
        );
        let n_val = view.catalog.existing(&filter.scope.bucket_type)?.n_val();
        let fold = Arc::new(RangeFold {
            behind: self.node.replicas().exclusions(&view, n_val).await?,
            node: self.node.clone(),
            filter,
            selects,
            parts,
            size: page::size(page_size),
        });
        Ok(paged(cursor, tokens, move |cursor| fold.clone().next(cursor)))
    }

    pub(crate) fn segment_stream<T: From<Keys>>(
        &self,
        request: v1::FetchClocksNvalRequest,
    ) -> Result<KeyStream<T>> {
        let (n_val, size) = (request.n_val, page::size(request.page_size));
        self.node.serving()?.0.check_tree(n_val)?;
        let segments: Arc<[u32]> = BTreeSet::from_iter(request.segments).into_iter().collect();
        limits::at_most("the number of segments", segments.len(), Filter::SEGMENTS_MAX)?;
        let exist = segments.last().is_none_or(|&last| last < tree::CACHED_SIZE);
        ensure!(exist, InvalidArgument, "segments must be below {}", tree::CACHED_SIZE);
        let (tokens, node) = (Tokens::of(&(n_val, &segments)), self.node.clone());
        let next = move |from: Vec<u8>| {
            let (node, segments) = (node.clone(), segments.clone());
            async move {
                let ((view, now), mut keys, mut from) =
                    (node.serving()?, Keys::default(), Some(from));
                let tree = ClusterTree { node: &node, view: &view, n_val };
                while let Some(start) = from.take_if(|_| !keys.is_full(size)) {
                    let (heads, next) =
                        tree.heads(&segments, start, (size - keys.keys.len()) as u32).await?;
                    keys.examined += heads.len() as u64;
                    keys.add(&heads, &view, now)?;
                    from = next;
                }
                Ok((keys, from))
            }
        };
        Ok(paged(tokens.read(&request.page_token)?.unwrap_or_default(), tokens, next))
    }
}
