//! One call of a user's: its tries, and its deadline.
//!
//! 1. A Put or a Delete is sent with `write_before`, a moment later by its gateway's clock.
//! 2. After a passing failure the request goes to the next gateway, if that is safe. Where a write
//!    may have applied, the call first waits until every clock is past its `write_before`.
//!
//! Invariant: once a call has succeeded, none of its tries can undo a later write.

use std::time::Duration;

use http::uri::PathAndQuery;
use kv_core::Reason;
use proto::time::{duration, stamp, timestamp};
use proto::v1::GetTimeRequest;
use tokio::time::Instant;
use tonic::Streaming;

use crate::error::{Error, Result};
use crate::gateways::{Clock, Gateway, Gateways};
use crate::request::Request;

const WRITE_WINDOW: Duration = Duration::from_secs(2);
const WRITE_WINDOW_MAX: Duration = Duration::from_secs(600);
const PAUSE_MIN: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(500);

pub(crate) struct Call<'a> {
    gateways: &'a Gateways,
    /// With none, each gateway is tried once.
    deadline: Option<Instant>,
    failures: usize,
    window: Duration,
    longest_pause: Duration,
    /// When the latest try of a write can no longer take effect.
    settled_at: Instant,
    pub may_have_applied: bool,
}

/// The messages of one try.
pub(crate) struct Answers<'a, T> {
    gateway: &'a Gateway,
    stream: Streaming<T>,
}

impl Gateway {
    fn failure(&self, error: Error) -> Error {
        match error.is_of_the_gateway() {
            true => self.has_failed(),
            false => self.has_answered(),
        }
        error
    }
}

impl<'a> Call<'a> {
    pub fn new(gateways: &'a Gateways, timeout: Option<Duration>) -> Self {
        Self {
            gateways,
            deadline: timeout
                .map(|timeout| Instant::now() + timeout.min(kv_core::base::limits::TTL_MAX)),
            failures: 0,
            window: timeout.map_or(WRITE_WINDOW, |timeout| WRITE_WINDOW.min(timeout / 4)),
            longest_pause: PAUSE_MIN,
            settled_at: Instant::now(),
            may_have_applied: false,
        }
    }

    pub async fn run<R: Request>(&mut self, mut request: R) -> Result<R::Response> {
        let may_repeat = self.deadline.is_some() || self.gateways.all.len() > 1;
        if let Some(id) = request.request_id().filter(|_| may_repeat) {
            id.get_or_insert_with(|| format!("{:032x}", rand::random::<u128>()));
        }
        let is_write = !request.time_limits().is_empty();
        loop {
            let gateway = self.gateways.next();
            if is_write && let Err(error) = self.limit(gateway, &mut request).await {
                self.recover(error, false).await?;
                continue;
            }
            let error = match self.try_at(gateway, request.clone()).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let is_unsure = error.is_unsure() && !R::IS_HARMLESS;
            self.may_have_applied |= is_unsure;
            if is_unsure && !is_write && request.request_id().is_none() {
                return Err(self.failure(error));
            }
            self.recover(error, is_unsure && is_write && !request.is_fenced()).await?;
        }
    }

    async fn limit(&mut self, gateway: &Gateway, request: &mut impl Request) -> Result<()> {
        let clock = match gateway.recent_clock() {
            Some(clock) => clock,
            None => {
                let time = self.try_at(gateway, GetTimeRequest {}).await?;
                *gateway.clock.lock().insert(Clock {
                    reading: stamp("now", time.now)?.unwrap_or_default(),
                    read_at: Instant::now(),
                    max_offset: duration("max_clock_offset", time.max_clock_offset)?
                        .unwrap_or_default(),
                })
            }
        };
        let limit = timestamp(clock.now().plus(self.window));
        request.time_limits().into_iter().for_each(|field| *field = limit);
        self.settled_at = Instant::now() + self.window + 2 * clock.max_offset;
        Ok(())
    }

    async fn try_at<R: Request>(&self, gateway: &Gateway, request: R) -> Result<R::Response> {
        self.receive(&mut self.open_at(gateway, request).await?).await
    }

    pub async fn open<R: Request>(&self, request: R) -> Result<Answers<'a, R::Response>> {
        self.open_at(self.gateways.next(), request).await
    }

    async fn open_at<'g, R: Request>(
        &self,
        gateway: &'g Gateway,
        request: R,
    ) -> Result<Answers<'g, R::Response>> {
        let mut grpc = kv_rpc::unlimited!(tonic::client::Grpc::new(gateway.channel.clone()));
        let (path, codec) =
            (PathAndQuery::from_static(R::PATH), tonic_prost::ProstCodec::default());
        let opened = grpc.server_streaming(tonic::Request::new(request), path, codec);
        Ok(Answers { gateway, stream: self.in_time(gateway, opened).await?.into_inner() })
    }

    pub async fn receive<T>(&self, Answers { gateway, stream }: &mut Answers<'_, T>) -> Result<T> {
        let ended = || tonic::Status::unavailable("the answer has ended early");
        let message =
            self.in_time(gateway, async { stream.message().await?.ok_or_else(ended) }).await?;
        gateway.has_answered();
        Ok(message)
    }

    async fn in_time<T>(
        &self,
        gateway: &Gateway,
        work: impl Future<Output = tonic::Result<T>>,
    ) -> Result<T> {
        let address = &gateway.address;
        let late =
            |_| Error::own(Reason::DeadlineExceeded, format!("{address} did not answer in time"));
        let result = match self.deadline {
            Some(deadline) => tokio::time::timeout_at(deadline, work).await.map_err(late),
            None => Ok(work.await),
        };
        let result = result.and_then(|it| it.map_err(|status| Error::at(address, &status)));
        result.map_err(|error| gateway.failure(error))
    }

    /// Waits for the next try, or gives the error back if there is to be none.
    pub async fn recover(&mut self, error: Error, settle: bool) -> Result<()> {
        if error.reason == Reason::TooLate && self.window < WRITE_WINDOW_MAX {
            self.window *= 2;
            // A write is late, too, by a reading from before this machine slept.
            self.gateways.all.iter().for_each(|gateway| *gateway.clock.lock() = None);
        } else {
            self.failures += 1;
        }
        let has_tried_all = self.deadline.is_none() && self.failures >= self.gateways.all.len();
        let is_one_wrong_address =
            error.reason == Reason::OtherRelease && !error.is_answer && self.gateways.all.len() > 1;
        if has_tried_all || !(error.is_passing() || is_one_wrong_address) {
            return Err(self.failure(error));
        }
        self.pause(error, settle).await
    }

    pub async fn pause(&mut self, cause: Error, settle: bool) -> Result<()> {
        let until = Instant::now() + self.longest_pause.mul_f64(rand::random());
        let until = if settle { until.max(self.settled_at) } else { until };
        self.longest_pause = PAUSE_MAX.min(2 * self.longest_pause);
        if self.deadline.is_some_and(|deadline| deadline <= until + PAUSE_MIN) {
            return Err(self.failure(cause));
        }
        tokio::time::sleep_until(until).await;
        Ok(())
    }

    pub fn failure(&self, error: Error) -> Error {
        Error { may_have_applied: error.may_have_applied || self.may_have_applied, ..error }
    }
}
