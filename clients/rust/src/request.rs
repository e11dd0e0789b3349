//! What the client knows of each call.

use prost_types::Timestamp;
use proto::v1;

/// The request of a call of `ebb.v1`.
pub trait Request: prost::Message + Clone + 'static {
    type Response: prost::Message + Default + 'static;
    const PATH: &str;
    /// Whether any number of tries, however late, do what one does.
    const IS_HARMLESS: bool;

    /// The `write_before` of each of its writes.
    fn time_limits(&mut self) -> Vec<&mut Option<Timestamp>>;

    fn request_id(&mut self) -> Option<&mut Option<String>> {
        None
    }

    /// Whether the cluster itself keeps a lost try from undoing a later write.
    fn is_fenced(&self) -> bool {
        false
    }
}

/// One that is answered in pages.
pub trait Paged: Request {
    const IS_STREAMED: bool;

    /// Makes it ask for what follows a page, and says whether anything does.
    fn go_past(&mut self, page: &Self::Response) -> bool;
}

include!(concat!(env!("OUT_DIR"), "/requests.rs"));
