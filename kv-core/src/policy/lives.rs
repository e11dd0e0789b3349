//! The creation and the deletion of a type.
//!
//! A deleted type leaves a record, so that stores can judge what is left of it, and peers learn of
//! its end. A new type of that name begins with a drop.
//!
//! Invariant: nothing that was written in one life of a name shows in a later one.

use crate::base::limits::{self, check_name};
use crate::policy::bucket_type::{BucketType, Level, TypeRecord};
use crate::policy::catalog::{Catalog, unknown_type};
use crate::policy::expiry::Cut;
use crate::policy::feeds::PAGES_TYPE;
use crate::policy::props::Props;
use crate::records::address::DEFAULT_TYPE;
use crate::{Result, Stamp, ensure};

impl TypeRecord {
    pub fn is_deleted(&self) -> bool {
        self.life % 2 == 1
    }

    fn next_life(&self, mut own: Level, at: Stamp) -> Self {
        own.cuts.add(Cut::dropping(at.max(self.own.cuts.dropped_before())));
        let (life, log, holds) = (self.life + 1, self.log.clone(), self.holds.clone());
        Self { own, life, log, holds, ..Self::default() }
    }
}

impl Catalog {
    /// Without those that have been deleted.
    pub fn existing_types(&self) -> impl Iterator<Item = (&str, &BucketType)> {
        self.types().filter(|(_, bucket_type)| !bucket_type.record.is_deleted())
    }

    pub fn existing(&self, name: &str) -> Result<&BucketType> {
        let found = self.bucket_type(name)?;
        let exists = !found.record.is_deleted() && name != PAGES_TYPE;
        if exists { Ok(found) } else { Err(unknown_type(name)) }
    }

    pub(crate) fn check_room_for(&self, name: &str, new: &TypeRecord) -> Result<()> {
        let is_alike = |(its, other): &(&str, &BucketType)| {
            *its != name && other.record.is_deleted() == new.is_deleted()
        };
        let count = 1 + self.types().filter(is_alike).count();
        match new.is_deleted() {
            true => limits::at_most("the number of deleted types", count, limits::DELETED_TYPES),
            false => limits::at_most("the number of types", count, limits::TYPES),
        }
    }

    pub(crate) fn created(&self, name: &str, props: &Props, at: Stamp) -> Result<TypeRecord> {
        check_name("bucket_type", name)?;
        ensure!(name != PAGES_TYPE, InvalidArgument, "the name {name:?} is reserved");
        ensure!(
            self.existing(name).is_err(),
            TypeExists,
            "the bucket type {name:?} exists; change it with UpdateType or `ebb type update`"
        );
        props.validate_as_type()?;
        let mut own = Level { props: props.clone(), ..Level::default() };
        own.date_changes(&Props::default(), at);
        let new = match self.types.get(name) {
            Some(deleted) => deleted.record.next_life(own, at),
            None => TypeRecord { own, ..TypeRecord::default() },
        };
        self.check_room_for(name, &new).map(|()| new)
    }

    pub(crate) fn deleted(&self, name: &str, at: Stamp) -> Result<TypeRecord> {
        let old = &self.existing(name)?.record;
        ensure!(name != DEFAULT_TYPE, InvalidArgument, "the type {name} cannot be deleted");
        if let Some(hold) = old.holds.standing().next() {
            let message =
                format!("the hold {:?} is on the type {name}; release it first", hold.name);
            return Err(crate::Reason::Held.because(message));
        }
        // A member that is cut off may go on writing to it.
        let backend_object_ttl = Some(limits::TTL_MIN);
        let props = Props { n_val: old.own.props.n_val, backend_object_ttl, ..Props::default() };
        let new = old.next_life(Level { props, ..Level::default() }, at);
        self.check_room_for(name, &new).map(|()| new)
    }
}
