//! Bucket properties: the chain from built-in over type to bucket, and what it refuses.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::limits::{DAY, N_VAL, TTL_MAX, TTL_MIN};
use crate::base::quorum::Quorum;
use crate::{Reason, Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeleteMode {
    Keep,
    Immediate,
    Delayed,
}

/// Which write of a key its TTL counts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TtlFrom {
    LastWrite,
    FirstWrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    BuiltIn,
    Type,
    Bucket,
    /// Forced by another property.
    Implied,
}

pub type Sources = BTreeMap<&'static str, Source>;

/// The value of a TTL that is switched off.
pub const OFF: Duration = Duration::ZERO;

/// How the audit trail writes a property.
trait Text {
    fn text(self) -> String;
}

macro_rules! texts {
    ($($type:ty: $text:expr;)*) => {$(
        impl Text for $type {
            fn text(self) -> String {
                $text(self)
            }
        }
    )*};
}

texts! {
    u32: |number: u32| number.to_string();
    bool: |flag: bool| flag.to_string();
    Quorum: |quorum: Quorum| quorum.to_string();
    Duration: crate::base::stamp::span_text;
    DeleteMode: |mode| format!("{mode:?}").to_lowercase();
    TtlFrom: |from| if from == TtlFrom::LastWrite { "last_write" } else { "first_write" }.to_owned();
}

macro_rules! properties {
    ($($name:ident: $type:ty = $built_in:expr,)*) => {
        /// What one type or one bucket sets.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Props {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<$type>,)*
        }

        /// What holds for a bucket.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Effective {
            $(pub $name: $type,)*
        }

        pub const NAMES: &[&str] = &[$(stringify!($name),)*];

        impl Props {
            /// Those that are set, by name.
            pub fn texts(&self) -> BTreeMap<String, String> {
                let all = [$((stringify!($name), self.$name.map(Text::text)),)*];
                all.into_iter().filter_map(|(name, text)| Some((name.to_owned(), text?))).collect()
            }

            /// Takes over the fields that `update` sets, and clears those named in `reset`.
            pub fn update(&mut self, update: &Self, reset: &[String]) -> Result<()> {
                for name in reset {
                    let also_set = match name.as_str() {
                        $(stringify!($name) => {
                            self.$name = None;
                            update.$name.is_some()
                        })*
                        _ => return Err(Reason::InvalidProperty.because(format!(
                            "cannot reset {name:.40}: the properties are {}", NAMES.join(", ")
                        ))),
                    };
                    ensure!(!also_set, InvalidProperty, "{name} is both set and reset; choose one");
                }
                $(self.$name = update.$name.or(self.$name);)*
                Ok(())
            }
        }

        impl From<&Effective> for Props {
            fn from(effective: &Effective) -> Self {
                Self { $($name: Some(effective.$name),)* }
            }
        }

        fn inherit(of_type: &Props, of_bucket: &Props) -> (Effective, Sources) {
            let mut sources = Sources::new();
            let effective = Effective { $($name: {
                let (value, source) = match (of_bucket.$name, of_type.$name) {
                    (Some(value), _) => (value, Source::Bucket),
                    (None, Some(value)) => (value, Source::Type),
                    (None, None) => ($built_in, Source::BuiltIn),
                };
                sources.insert(stringify!($name), source);
                value
            },)* };
            (effective, sources)
        }
    };
}

properties! {
    n_val: u32 = 3,
    r: Quorum = Quorum::Majority,
    w: Quorum = Quorum::Majority,
    pr: Quorum = Quorum::Count(0),
    pw: Quorum = Quorum::Count(0),
    notfound_ok: bool = true,
    sloppy_quorum: bool = true,
    sync: bool = true,
    allow_mult: bool = true,
    last_write_wins: bool = false,
    sweeper_object_ttl: Duration = OFF,
    backend_object_ttl: Duration = OFF,
    aae_tree_exclude: bool = false,
    delete_mode: DeleteMode = DeleteMode::Delayed,
    delete_delay: Duration = Duration::from_secs(3),
    sweeper_tomb_ttl: Duration = OFF,
    undo_window: Duration = DAY,
    ttl_from: TtlFrom = TtlFrom::LastWrite,
}

fn is_on(ttl: Option<Duration>) -> bool {
    ttl.is_some_and(|ttl| ttl != OFF)
}

/// The bucket's value, else the type's, else the built-in one; then the rules of precedence.
pub fn resolve(of_type: &Props, of_bucket: &Props) -> (Effective, Sources) {
    let (mut props, mut sources) = inherit(of_type, of_bucket);
    macro_rules! imply {
        ($name:ident = $value:expr) => {
            if std::mem::replace(&mut props.$name, $value) != $value {
                sources.insert(stringify!($name), Source::Implied);
            }
        };
    }
    if is_on(of_bucket.sweeper_object_ttl) {
        imply!(backend_object_ttl = OFF);
    }
    if is_on(of_bucket.backend_object_ttl) {
        imply!(sweeper_object_ttl = OFF);
    }
    if props.sweeper_object_ttl != OFF {
        imply!(aae_tree_exclude = false);
    }
    if props.backend_object_ttl != OFF {
        imply!(aae_tree_exclude = true);
    }
    if props.allow_mult {
        imply!(last_write_wins = false);
    }
    (props, sources)
}

impl Props {
    /// Refuses a value out of range, and a contradiction inside this one type or bucket.
    pub fn validate(&self, n_val: u32) -> Result<()> {
        ensure!((1..=N_VAL).contains(&n_val), InvalidProperty, "n_val must be from 1 to {N_VAL}");
        for (name, quorum) in [("r", self.r), ("w", self.w), ("pr", self.pr), ("pw", self.pw)] {
            quorum.map_or(Ok(()), |quorum| quorum.check(name, n_val))?;
        }
        for (name, ttl) in [
            ("sweeper_object_ttl", self.sweeper_object_ttl),
            ("backend_object_ttl", self.backend_object_ttl),
            ("sweeper_tomb_ttl", self.sweeper_tomb_ttl),
        ] {
            ensure!(
                ttl.is_none_or(|ttl| ttl == OFF || (TTL_MIN..=TTL_MAX).contains(&ttl)),
                InvalidProperty,
                "{name} must be from 1 second to 100 years, or 0s for off"
            );
        }
        for (name, span) in [("delete_delay", self.delete_delay), ("undo_window", self.undo_window)]
        {
            ensure!(span <= Some(TTL_MAX), InvalidProperty, "{name} must be at most 100 years");
        }

        let (sweeper, backend) = (is_on(self.sweeper_object_ttl), is_on(self.backend_object_ttl));
        let contradiction = if sweeper && backend {
            "sweeper_object_ttl and backend_object_ttl cannot both be on; set the other to 0s"
        } else if sweeper && self.aae_tree_exclude == Some(true) {
            "sweeper_object_ttl needs the AAE store, so aae_tree_exclude cannot be true; reset it"
        } else if backend && self.aae_tree_exclude == Some(false) {
            "backend_object_ttl implies aae_tree_exclude, so that cannot be false; reset it"
        } else if self.last_write_wins == Some(true) && self.allow_mult == Some(true) {
            LAST_WRITE_WINS_NEEDS
        } else {
            return Ok(());
        };
        Err(Reason::InvalidProperty.because(contradiction))
    }

    /// As [`Props::validate`], for a type, which has only the built-in values to inherit.
    pub fn validate_as_type(&self) -> Result<()> {
        let (inherited, _) = inherit(self, &Self::default());
        self.validate(inherited.n_val)?;
        let contradicts = inherited.last_write_wins && inherited.allow_mult;
        ensure!(!contradicts, InvalidProperty, "{LAST_WRITE_WINS_NEEDS}");
        Ok(())
    }

    /// Guards against a slip of the unit, such as 30 seconds for 30 days.
    pub fn check_short_ttl(&self, allowed: bool) -> Result<()> {
        match self.sweeper_object_ttl {
            Some(ttl) if !allowed && ttl != OFF && ttl < DAY => Err(Reason::ShortTtl.because(format!(
                "a sweeper_object_ttl of {} is under a day; set allow_short_ttl if that is meant, \
                 or use backend_object_ttl for short-lived data",
                crate::base::stamp::span_text(ttl)
            ))),
            _ => Ok(()),
        }
    }
}

const LAST_WRITE_WINS_NEEDS: &str = "last_write_wins needs allow_mult=false; set that too";

impl Effective {
    /// The bucket's TTL, of either kind.
    pub fn ttl(&self) -> Option<Duration> {
        [self.sweeper_object_ttl, self.backend_object_ttl].into_iter().find(|&ttl| ttl != OFF)
    }

    /// The TTL of `next`, if it is under a day and this one is none or over a day.
    pub fn short_ttl_after_long(&self, next: &Self) -> Option<Duration> {
        next.ttl().filter(|&ttl| ttl < DAY && self.ttl().is_none_or(|old| old > DAY))
    }

    /// This TTL, if `next` ends it. A change of kind counts: the new kind must find what the
    /// old one had killed.
    pub fn replaced_ttl(&self, next: &Self) -> Option<Duration> {
        let ttls = |props: &Self| (props.sweeper_object_ttl, props.backend_object_ttl);
        self.ttl().filter(|_| ttls(self) != ttls(next))
    }

    /// How long a tombstone stays at least; `None` keeps it until it is reaped by hand.
    pub fn least_tombstone_age(&self) -> Option<Duration> {
        match self.delete_mode {
            DeleteMode::Immediate => Some(Duration::ZERO),
            DeleteMode::Delayed => Some(self.delete_delay),
            DeleteMode::Keep => Some(self.sweeper_tomb_ttl).filter(|&ttl| ttl != OFF),
        }
    }
}
