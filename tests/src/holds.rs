//! The calls about holds.

use proto::v1;
use tonic::Status;

use crate::{Bucket, Client};

impl Bucket {
    pub async fn try_hold(
        &self,
        name: &str,
        edit: impl FnOnce(&mut v1::PlaceHoldRequest, &mut v1::Filter),
    ) -> Result<v1::PlaceHoldResponse, Status> {
        let mut request = v1::PlaceHoldRequest { name: name.to_owned(), ..Default::default() };
        let mut filter = self.filter();
        edit(&mut request, &mut filter);
        request.filter = Some(filter);
        Ok(self.client.holds().place_hold(request).await?.into_inner())
    }

    /// Returns when it is in force.
    pub async fn hold(&self, name: &str, edit: impl FnOnce(&mut v1::Filter)) -> v1::Job {
        let placed = self.try_hold(name, |_, filter| edit(filter)).await.unwrap();
        self.client.await_done(&placed.job_id).await
    }
}

impl Client {
    pub async fn try_release(
        &self,
        name: &str,
        validate_only: bool,
    ) -> Result<v1::ReleaseHoldResponse, Status> {
        let request =
            v1::ReleaseHoldRequest { name: name.to_owned(), validate_only, ..Default::default() };
        Ok(self.holds().release_hold(request).await?.into_inner())
    }

    pub async fn release(&self, name: &str) -> v1::Job {
        self.await_done(&self.try_release(name, false).await.unwrap().job_id).await
    }

    /// Each with its state.
    pub async fn list_holds(&self) -> Vec<(String, v1::HoldState)> {
        let request = v1::ListHoldsRequest { page_size: 10_000, ..Default::default() };
        let holds = self.holds().list_holds(request).await.unwrap().into_inner().holds;
        holds.iter().map(|hold| (hold.name.clone(), hold.state())).collect()
    }
}
