//! The status page. It only reads, has no script, and loads nothing from elsewhere.

mod census;
mod chart;
mod html;

use std::time::Duration;

use base64::Engine;
use http::{HeaderMap, Response, StatusCode, header};
use kv_core::cluster::job::JobQuery;
use kv_core::policy::access::Need;
use kv_core::{Reason, Result};
use proto::v1;

use crate::Gateway;
use crate::tokens::credentials;

const JOBS_SHOWN: usize = 15;
/// The page matters most when there is no quorum, so it does not wait for one.
const JOBS_LIMIT: Duration = Duration::from_secs(1);
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";

/// A browser sends the token as the password of any user.
fn token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let password = || {
        let pair = base64::engine::general_purpose::STANDARD
            .decode(credentials(headers, "Basic")?)
            .ok()?;
        pair.splitn(2, |&byte| byte == b':').nth(1).map(<[u8]>::to_vec)
    };
    credentials(headers, "Bearer").map(<[u8]>::to_vec).or_else(password)
}

impl Gateway {
    /// `query` is what follows the `?` in the page's address.
    pub async fn status_page(
        &self,
        headers: &HeaderMap,
        query: &str,
    ) -> http::Result<Response<String>> {
        let response = Response::builder()
            .header(header::CACHE_CONTROL, "no-store")
            .header(header::CONTENT_SECURITY_POLICY, POLICY)
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
        let error = match self.render(headers, query).await {
            Ok(html) => {
                return response
                    .header(header::CONTENT_TYPE, "text/html; charset=utf-8")
                    .body(html);
            }
            Err(error) => error,
        };
        let response = match error.reason {
            Reason::Unauthenticated => response.status(StatusCode::UNAUTHORIZED).header(
                header::WWW_AUTHENTICATE,
                r#"Basic realm="Ebb: give a token as the password""#,
            ),
            Reason::PermissionDenied => response.status(StatusCode::FORBIDDEN),
            Reason::InvalidArgument => response.status(StatusCode::BAD_REQUEST),
            _ => response.status(StatusCode::SERVICE_UNAVAILABLE),
        };
        response
            .header(header::CONTENT_TYPE, "text/plain; charset=utf-8")
            .body(format!("{error}\n"))
    }

    async fn render(&self, headers: &HeaderMap, query: &str) -> Result<String> {
        self.identify(token(headers).as_deref())?.check(Need::of("GetStatus"))?;
        let _room = self.rooms.enter(v1::aae_fold_server::SERVICE_NAME, "ObjectStats")?;
        let after = census::Cursor::read(query.strip_prefix("after=").unwrap_or_default())?;
        let (census, jobs) = tokio::join!(self.census(after), self.recent_jobs());
        let (view, now) = (self.node.view(), self.node.clock.unchecked());
        Ok(html::Page {
            gateway: &self.node.name,
            now,
            view: &view,
            status: self.status(),
            jobs,
            census,
        }
        .render())
    }

    /// The active jobs, and then those that ended last, if the control plane answers.
    async fn recent_jobs(&self) -> Vec<v1::Job> {
        let query = JobQuery { limit: JOBS_SHOWN, ..JobQuery::default() };
        let latest = tokio::time::timeout(JOBS_LIMIT, self.node.find_jobs(&query)).await;
        let (view, latest) =
            (self.node.view(), latest.ok().and_then(Result::ok).unwrap_or_default());
        let ended =
            latest.iter().filter(|job| job.state.has_ended() && !view.jobs.contains_key(&job.id));
        view.jobs.values().rev().map(|job| &**job).chain(ended).map(Into::into).collect()
    }
}
