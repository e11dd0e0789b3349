//! From an HTTP request to its page.

use std::sync::Arc;

use base64::Engine;
use http::{HeaderMap, Response, StatusCode, Uri, header};
use kv_core::policy::access::Need;
use kv_core::{Error, Reason, Result};
use maud::html;
use tonic::Code;

use super::frame::Content;
use super::history::History;
use super::page::{Page, Shared};
use super::text::sentence;
use crate::Gateway;
use crate::tokens::{CALLER, credentials};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

#[derive(Clone)]
pub struct Console(Arc<Shared>);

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

fn status_of(error: &Error) -> StatusCode {
    match proto::code(error.reason) {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}

impl Console {
    pub fn start(gateway: Gateway) -> Self {
        let history = History::new(gateway.node.clone());
        gateway.node.spawn_worker(history.clone());
        Self(Arc::new(Shared::new(gateway, history)))
    }

    pub async fn answer(&self, uri: &Uri, headers: &HeaderMap) -> http::Result<Response<String>> {
        let (status, kind, body) = match uri.path() {
            "/console.css" => (StatusCode::OK, "css", include_str!("console.css").to_owned()),
            "/console.js" => (StatusCode::OK, "javascript", include_str!("console.js").to_owned()),
            _ => match self.render(uri, headers).await {
                Ok((status, html)) => (status, "html", html),
                Err(error) => (status_of(&error), "plain", format!("{error}\n")),
            },
        };
        let mut response = Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))
            .header(header::CACHE_CONTROL, "no-store")
            .header(header::CONTENT_SECURITY_POLICY, POLICY)
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
        if status == StatusCode::UNAUTHORIZED {
            let challenge = r#"Basic realm="Ebb: give a token as the password""#;
            response = response.header(header::WWW_AUTHENTICATE, challenge);
        }
        response.body(body)
    }

    async fn render(&self, uri: &Uri, headers: &HeaderMap) -> Result<(StatusCode, String)> {
        let gateway = &self.0.gateway;
        let caller = gateway.identify(token(headers).as_deref())?;
        caller.check(Need::of("GetStatus"))?;
        let _room = gateway.rooms.enter(proto::v1::cluster_server::SERVICE_NAME, "GetStatus")?;
        let (page, path) = (Page::new(&self.0, uri.query().unwrap_or_default()), &uri.path()[1..]);
        let (status, content) = match CALLER.scope(caller, Box::pin(content(&page, path))).await {
            Some(Ok(content)) => (StatusCode::OK, content),
            Some(Err(error)) => {
                let said = html! { p.note { (sentence(&error.message)) } };
                (status_of(&error), Content::new("Not shown", said))
            }
            None => (StatusCode::NOT_FOUND, Content::new("There is no such page", html! {})),
        };
        Ok((status, page.frame(path, content).into_string()))
    }
}

async fn content(page: &Page<'_>, path: &str) -> Option<Result<Content>> {
    Some(
        match path {
            "" => Ok(page.overview().await),
            "buckets" => Ok(page.buckets().await),
            "bucket" => page.bucket().await,
            "jobs" => page.jobs().await,
            "job" => page.job().await,
            "members" => Ok(page.members()),
            "member" => page.member(),
            "peers" => Ok(page.peers()),
            "peer" => page.peer(),
            "holds" => Ok(page.holds()),
            "undo" => Ok(page.undo()),
            "feeds" => Ok(page.feeds()),
            "backups" => page.backups().await,
            "audit" => page.audit().await,
            _ => return None,
        }
        .map_err(|error| match error.reason {
            Reason::NoLeader => error.and("this page needs the control quorum"),
            _ => error,
        }),
    )
}
