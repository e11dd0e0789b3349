//! Page sizes and page tokens.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kv_core::base::limits;
use kv_core::records::encoding;
use kv_core::{Reason, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

const DEFAULT_SIZE: usize = 1000;

pub fn size(requested: u32) -> usize {
    if requested == 0 { DEFAULT_SIZE } else { limits::PAGE_SIZE.min(requested as usize) }
}

/// Issues and reads the tokens of one listing. A token is refused by any other.
#[derive(Clone, Copy, Debug)]
pub struct Tokens(u64);

impl Tokens {
    /// `listing` is whatever must stay the same from page to page.
    pub fn of(listing: &impl Serialize) -> Self {
        Self(encoding::subject(listing))
    }

    /// Empty if there is no next page.
    pub fn issue(self, next: Option<&impl Serialize>) -> String {
        next.map(|next| URL_SAFE_NO_PAD.encode(encoding::seal(next, self.0))).unwrap_or_default()
    }

    pub fn read<T: DeserializeOwned>(self, token: &str) -> Result<Option<T>> {
        if token.is_empty() {
            return Ok(None);
        }
        let sealed = URL_SAFE_NO_PAD.decode(token).ok();
        sealed.and_then(|sealed| encoding::unseal(&sealed, self.0)).map(Some).ok_or_else(|| {
            Reason::InvalidArgument.because(
                "page_token is garbled or belongs to another request; \
                 repeat the request unchanged, with the token as it was returned",
            )
        })
    }

    /// Cuts a page off `items` by count and by bytes, and gives the token for the rest.
    pub fn cut<T, K: Serialize>(
        self,
        items: &mut Vec<T>,
        size: usize,
        bytes: impl Fn(&T) -> usize,
        position: impl Fn(&T) -> K,
    ) -> String {
        let mut total = 0;
        let has_room = |item: &&T| {
            let before = total;
            total += bytes(item);
            before < limits::PAGE_BYTES
        };
        let kept = items.iter().take(size).take_while(has_room).count();
        let has_more = kept < items.len();
        items.truncate(kept);
        self.issue(items.last().filter(|_| has_more).map(position).as_ref())
    }
}
