//! The generated gRPC code, and conversions between its messages and kv-core's types.

mod audit;
mod error;
mod feeds;
mod folds;
mod jobs;
mod objects;
pub mod page;
mod props;
pub mod time;
mod wire;
pub mod words;

mod generated {
    pub mod v1 {
        tonic::include_proto!("ebb.v1");
    }

    #[expect(clippy::large_enum_variant, reason = "messages are decoded once and taken apart")]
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
pub use wire::{Wire, unknown};

/// The encoded file descriptor set of `ebb.v1`.
pub const PUBLIC_DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));
/// That of `google.rpc`, with which a client that uses reflection decodes an error's details.
pub const ERROR_DESCRIPTOR: &[u8] = tonic_types::pb::FILE_DESCRIPTOR_SET;
