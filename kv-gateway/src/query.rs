//! Query.
//!
//! 1. Ask every readable storage node for its next matches.
//! 2. Up to the point that all of them have reached, take each match on which the key's
//!    replicas agree. Settle any other by reading the object.
//!
//! Invariant: a replica that missed a delete or a rewrite cannot put a key into the results, and
//! one that missed a write cannot keep one out, as each partition needs a replica that missed none.

use std::collections::BTreeMap;

use futures::future::{join_all, try_join_all};
use kv_core::base::limits;
use kv_core::base::quorum::Votes;
use kv_core::records::address::type_or_default;
use kv_core::records::index::{Match, Term};
use kv_core::scans::query::{Query, QueryPage};
use kv_core::{Address, Name, Reason, Result, Stamp, View, ensure};
use kv_replicas::HasReplicas;
use kv_replicas::coverage::Exclusions;
use proto::Wire;
use proto::internal;
use proto::page::{self, Tokens};
use proto::v1::{self, QueryRequest, QueryResponse};

use crate::Gateway;
use crate::read::Values;
use crate::route::Key;

/// Disputed matches that are read at once.
const READS_AT_ONCE: usize = 64;

fn parse(request: QueryRequest) -> Result<Query> {
    let term = |term: Option<v1::Term>| term.map(Term::try_from).transpose();
    let (equals, from, to) = (term(request.equals)?, term(request.from)?, term(request.to)?);
    let is_range = from.is_some() || to.is_some();
    ensure!(
        equals.is_none() || !is_range,
        InvalidArgument,
        "give equals, or from and to, not both"
    );
    let query = Query {
        bucket_type: type_or_default(&request.bucket_type).to_owned(),
        bucket: request.bucket,
        index: request.index,
        from: equals.clone().or(from),
        to: equals.or(to),
    };
    query.validate().map(|()| query)
}

fn bytes(found: &Match) -> usize {
    found.key.len() + found.term.bytes() + 16
}

impl Gateway {
    pub(crate) async fn query_page(&self, request: QueryRequest) -> Result<QueryResponse> {
        crate::tokens::check_type(Some(&request.bucket_type))?;
        let (size, token) = (page::size(request.page_size), request.page_token.clone());
        let query = parse(request)?;
        let tokens = Tokens::of(&query);
        let (mut after, mut matches) = (tokens.read(&token)?, Vec::new());
        let (view, _) = self.node.serving()?;
        let behind = self
            .node
            .replicas()
            .exclusions(&view, view.catalog.existing(&query.bucket_type)?.n_val())
            .await?;
        // One match beyond the page tells whether there is another page.
        while matches.len() <= size
            && matches.iter().map(bytes).sum::<usize>() < 2 * limits::PAGE_BYTES
        {
            after = self
                .next_matches(
                    &query,
                    &behind,
                    after.as_ref(),
                    size + 1 - matches.len(),
                    &mut matches,
                )
                .await?;
            if after.is_none() {
                break;
            }
        }
        let next_page_token = tokens.cut(&mut matches, size, bytes, Match::clone);
        let public = |Match { term, key }| v1::Match { key, term: Some(term.into()) };
        Ok(QueryResponse { matches: matches.into_iter().map(public).collect(), next_page_token })
    }

    /// Adds matches, and returns the point up to which they are complete, unless that is the end.
    async fn next_matches(
        &self,
        query: &Query,
        behind: &Exclusions,
        after: Option<&Match>,
        wanted: usize,
        matches: &mut Vec<Match>,
    ) -> Result<Option<Match>> {
        let (view, pages) = loop {
            let (view, now) = self.node.serving()?;
            let pages = self.ask_replicas(&view, now, query, behind.clone(), after, wanted).await;
            if self.node.layout() == view.topology.layout {
                break (view, pages?);
            }
        };
        // While partitions move, an index also has entries of those that its node is not read for.
        let is_owner = |name: &Name, found: &Match| -> Result<bool> {
            let address = || Address::new(&query.bucket_type, &query.bucket, &found.key);
            Ok(view.topology.transfer.is_none() || view.primaries(&address()?)?.contains(name))
        };
        let reached = pages.values().filter_map(|page| page.reached.as_ref()).min().cloned();
        let mut votes = BTreeMap::<&Match, usize>::new();
        for (name, found) in
            pages.iter().flat_map(|(name, page)| std::iter::repeat(name).zip(&page.matches))
        {
            if reached.as_ref().is_none_or(|reached| found <= reached) && is_owner(name, found)? {
                *votes.entry(found).or_default() += 1;
            }
        }
        let holds = async |found: &Match, votes: usize| {
            let mut key = Key::new(&self.lanes, &query.bucket_type, &query.bucket, &found.key)?;
            let asked = view
                .primaries(&key.address)?
                .iter()
                .filter(|name| pages.contains_key(*name))
                .count();
            if votes == asked {
                return Ok(true);
            }
            let all = |key: &Key| {
                let replicas = asked.min(key.replicas());
                Ok(Votes { replicas, primaries: replicas })
            };
            let object = Box::pin(self.read(&mut key, all, true, Values::Visible)).await?.object;
            query.confirms(found, &object, &key.rules, key.now)
        };
        for chunk in votes.into_iter().collect::<Vec<_>>().chunks(READS_AT_ONCE) {
            let checks: Vec<_> = chunk.iter().map(|&(found, votes)| holds(found, votes)).collect();
            let held = chunk.iter().zip(try_join_all(checks).await?).filter(|(_, holds)| *holds);
            matches.extend(held.map(|((found, _), _)| Match::clone(found)));
        }
        Ok(reached)
    }

    async fn ask_replicas(
        &self,
        view: &View,
        now: Stamp,
        query: &Query,
        mut failures: Exclusions,
        after: Option<&Match>,
        wanted: usize,
    ) -> Result<BTreeMap<Name, QueryPage>> {
        let (ring, n_val) = (view.ring(), view.catalog.existing(&query.bucket_type)?.n_val());
        // Each node holds only its share of the matches.
        let limit = wanted.min(16 + 3 * wanted * ring.replicas(n_val) / (2 * ring.nodes().len()));
        let request = internal::QueryRequest {
            query: query.to_wire(),
            after: after.map(Wire::to_wire),
            limit: limit as u32,
            now: now.0,
            rules_version: view.rules_version(),
        };
        let ask = async |name: &Name| {
            let request = request.clone();
            self.node
                .replicas()
                .vnode(name, |mut vnode| async move { vnode.query(request).await })
                .await
                .and_then(QueryPage::from_wire)
        };
        let mut pages = BTreeMap::new();
        let asks: Vec<_> = ring.nodes().iter().map(ask).collect();
        for (name, page) in ring.nodes().iter().zip(join_all(asks).await) {
            match page {
                Ok(page) => drop(pages.insert(name.clone(), page)),
                Err(error) if error.reason == Reason::Moved => {
                    self.node.view_from(view.rules_version() + 1).await?;
                    failures.add(name.clone(), error);
                }
                Err(error) => failures.add(name.clone(), error),
            }
        }
        self.node.replicas().cover(view, n_val, ring.partitions(), &failures).map(|_| pages)
    }
}
