//! The generated gRPC code, and conversions between its messages and kv-core's types.

mod document;
mod error;
mod folds;
mod jobs;
mod objects;
pub mod page;
mod props;
pub mod time;
pub mod words;

mod generated {
    pub mod v1 {
        tonic::include_proto!("ebb.v1");
    }

    pub mod internal {
        pub mod v2 {
            tonic::include_proto!("ebb.internal.v2");
        }
    }
}

pub use error::{code, from_status, respond, to_status};
pub use generated::internal::v2 as internal;
pub use generated::v1;
pub use props::sources;

/// The encoded file descriptor set of `ebb.v1`.
pub const PUBLIC_DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

/// The name under which an AAE store reads its vnode's change log.
pub const AAE_READER: &str = "aae";
