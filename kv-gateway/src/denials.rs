//! What the audit trail says of an administrative call that was denied.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use kv_core::base::limits::{NAME_BYTES, REASON_BYTES};
use kv_core::cluster::audit::Event;
use kv_core::records::address::type_or_default;
use parking_lot::Mutex;
use prost::Message;
use proto::v1;
use tonic::body::Body;

/// A longer request is recorded without what it was about.
const SEEN_BYTES: usize = 16 * 1024;
const READ_LIMIT: Duration = Duration::from_secs(1);
/// gRPC puts a flag and a length before a message.
const FRAMING_BYTES: usize = 5;

/// An administrative call, which may yet be denied.
pub struct Attempt {
    event: Event,
    seen: Arc<Mutex<Vec<u8>>>,
}

fn clip(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].to_owned()
}

fn about(bucket_type: &str, bucket: &str, reason: &str) -> Event {
    let bucket_type = clip(type_or_default(bucket_type), NAME_BYTES);
    Event { bucket_type, bucket: clip(bucket, NAME_BYTES), ..because(reason) }
}

fn because(reason: &str) -> Event {
    Event { reason: clip(reason, REASON_BYTES), ..Event::default() }
}

fn over(filter: Option<v1::Filter>, reason: &str) -> Event {
    let filter = filter.filter(|it| !it.all_types);
    filter.map_or_else(|| because(reason), |it| about(&it.bucket_type, &it.bucket, reason))
}

fn subject(call: &str, message: &[u8]) -> Option<Event> {
    macro_rules! by_request {
        ($($call:literal as $request:ident: |$it:ident| $event:expr,)*) => {
            match call {
                $($call => v1::$request::decode(message).ok().map(|$it| $event),)*
                _ => None,
            }
        };
    }
    let job = |id: &str| Event { job_id: clip(id, NAME_BYTES), ..Event::default() };
    let decision = |id: &str, reason: &str| Event {
        details: [("of_job".to_owned(), clip(id, NAME_BYTES))].into(),
        ..because(reason)
    };
    let peer = |name: &str| Event {
        details: [("peer".to_owned(), clip(name, NAME_BYTES))].into(),
        ..Event::default()
    };
    let hold = |name: &str, event: Event| Event {
        details: [("hold".to_owned(), clip(name, NAME_BYTES))].into(),
        ..event
    };
    let feed = |name: &str, event: Event| Event {
        details: [("feed".to_owned(), clip(name, NAME_BYTES))].into(),
        ..event
    };
    by_request! {
        "CreateFeed" as CreateFeedRequest: |it| feed(&it.name, about(&it.bucket_type, &it.bucket, "")),
        "DeleteFeed" as DeleteFeedRequest: |it| feed(&it.name, Event::default()),
        "PlaceHold" as PlaceHoldRequest: |it| hold(&it.name, over(it.filter, &it.reason)),
        "ReleaseHold" as ReleaseHoldRequest: |it| hold(&it.name, because(&it.reason)),
        "CreateType" as CreateTypeRequest: |it| about(&it.bucket_type, "", ""),
        "DeleteType" as DeleteTypeRequest: |it| about(&it.bucket_type, "", ""),
        "UpdateType" as UpdateTypeRequest: |it| about(&it.bucket_type, "", &it.reason),
        "UpdateBucket" as UpdateBucketRequest: |it| about(&it.bucket_type, &it.bucket, &it.reason),
        "DropBucket" as DropBucketRequest: |it| about(&it.bucket_type, &it.bucket, &it.reason),
        "EraseKeys" as EraseKeysRequest: |it| over(it.filter, &it.reason),
        "ReapTombs" as ReapTombsRequest: |it| over(it.filter, &it.reason),
        "RepairKeysRange" as RepairKeysRangeRequest: |it| over(it.filter, &it.reason),
        "ReplKeysRange" as ReplKeysRangeRequest: |it| over(it.filter, &it.reason),
        "PauseJob" as PauseJobRequest: |it| job(&it.job_id),
        "ResumeJob" as ResumeJobRequest: |it| job(&it.job_id),
        "CancelJob" as CancelJobRequest: |it| job(&it.job_id),
        "UndoJob" as UndoJobRequest: |it| decision(&it.job_id, &it.reason),
        "FinalizeJob" as FinalizeJobRequest: |it| decision(&it.job_id, &it.reason),
        "Commit" as CommitRequest: |it| because(&it.reason),
        "Backup" as BackupRequest: |it| because(&it.reason),
        "PruneBackups" as PruneBackupsRequest: |it| because(&it.reason),
        "ForgetBackups" as ForgetBackupsRequest: |it| because(&it.reason),
        "Restore" as RestoreRequest: |it| over(it.filter, &it.reason),
        "AddPeer" as AddPeerRequest: |it| peer(&it.name),
        "PausePeer" as PausePeerRequest: |it| peer(&it.name),
        "ResumePeer" as ResumePeerRequest: |it| peer(&it.name),
        "RemovePeer" as RemovePeerRequest: |it| peer(&it.name),
        "FullSync" as FullSyncRequest: |it| peer(&it.name),
    }
}

impl Attempt {
    pub fn at(method: &str) -> Option<Self> {
        Event::of_call(method, "denied").map(|event| Self { event, seen: Arc::default() })
    }

    /// Keeps the start of the request as it is read.
    pub fn watch(&self, body: Body) -> Body {
        let seen = self.seen.clone();
        Body::new(body.map_frame(move |frame| {
            let (seen, data) = (&mut *seen.lock(), frame.data_ref().map_or(&[][..], |data| data));
            seen.extend(data.iter().take(SEEN_BYTES - seen.len()));
            frame
        }))
    }

    /// For a request that no service will read. One that is slow or cut short is denied all the same.
    pub async fn read(&self, watched: Body) {
        drop(tokio::time::timeout(READ_LIMIT, Limited::new(watched, SEEN_BYTES).collect()).await);
    }

    pub fn denied(self, actor: String) -> Event {
        let (seen, Event { kind, call, outcome, .. }) = (self.seen.lock(), self.event);
        let message = seen.get(FRAMING_BYTES..).filter(|_| seen.len() < SEEN_BYTES);
        let subject = message.and_then(|message| subject(&call, message)).unwrap_or_default();
        Event { actor, kind, call, outcome, ..subject }
    }
}
