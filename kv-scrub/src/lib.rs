//! Takes dead data out of a store's files: by `storage.erase_within`, and at once for a purge.

mod keeper;
mod requests;
mod scrubber;

pub use keeper::Keeper;
pub use requests::Requests;
pub use scrubber::Scrubber;
