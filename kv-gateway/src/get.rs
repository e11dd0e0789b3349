//! Get.

use kv_core::policy::access::Need;
use kv_core::{Object, Result};
use proto::v1::{self, GetRequest, GetResponse};

use crate::Gateway;
use crate::read::Values;
use crate::route::Key;

impl Key {
    /// What a client is shown of an object, oldest first.
    pub fn siblings(&self, object: &Object) -> Result<Vec<v1::Sibling>> {
        let mut visible: Vec<_> = self.rules.visible(object, self.now).collect();
        visible.sort_by_key(|sibling| (sibling.stamps.last_modified, sibling.stamps.written_at));
        visible.into_iter().map(|sibling| v1::Sibling::of(sibling, &self.rules)).collect()
    }
}

impl Gateway {
    pub(crate) async fn get_one(&self, request: GetRequest) -> Result<GetResponse> {
        let open = if request.touch { Key::for_writing } else { Key::new };
        let mut key = open(&self.lanes, &request.bucket_type, &request.bucket, &request.key)?;
        let needed = |key: &Key| key.read_quorum(request.r.as_deref(), request.pr.as_deref());
        let notfound_ok = request.notfound_ok.unwrap_or(key.rules.props.notfound_ok);
        let mut touched = None;
        if request.touch {
            crate::tokens::check(Need::of("Touch"))?;
            touched = Some(Box::pin(self.renew(&mut key, needed, Values::Visible)).await?);
        }
        let object = loop {
            let object = match touched.take() {
                Some(object) => object,
                None => self.read(&mut key, needed, notfound_ok, Values::Visible).await?.object,
            };
            // A read that took a while must not show what has expired or been dropped meanwhile.
            key.refresh()?;
            // New rules may show a sibling whose value was not fetched.
            if key.rules.visible(&object, key.now).all(|sibling| sibling.body.is_some()) {
                break object;
            }
        };
        let mut siblings = key.siblings(&object)?;
        if request.head {
            siblings.iter_mut().for_each(|sibling| sibling.value.clear());
        }
        let is_known = object != Object::default() && key.rules.shows_context(&object, key.now);
        let context = if is_known { key.context(&object) } else { Default::default() };
        Ok(GetResponse { found: !siblings.is_empty(), siblings, context })
    }
}
