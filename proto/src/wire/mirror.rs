//! Derives conversions from lists of names.

use kv_core::{Error, Reason, Result};

/// A value that travels as `M`, which is a message or the type of a field.
pub trait Wire<M>: Sized {
    fn to_wire(&self) -> M;
    fn from_wire(message: M) -> Result<Self>;
}

/// What a later release may send only once every member runs it.
pub fn unknown(what: &str) -> Error {
    Reason::Corrupt.because(format!("a message has a kind of {what} that this release lacks"))
}

/// A field that holds a message and is absent reads as the empty message.
macro_rules! as_field {
    ($core:ty => $message:ty) => {
        impl $crate::wire::mirror::Wire<Option<$message>> for $core {
            fn to_wire(&self) -> Option<$message> {
                Some(self.to_wire())
            }

            fn from_wire(field: Option<$message>) -> kv_core::Result<Self> {
                Self::from_wire(field.unwrap_or_default())
            }
        }
    };
}

/// `Type => Message { fields }`. What is no struct of those fields says how it is made of them.
macro_rules! messages {
    ($($core:ty => $message:ident { $($field:ident),* $(,)? } $(as [$($shape:tt)*])?)*) => {
        $(messages!(@one $core, $message, [$($field)*], $($($shape)*)?);)*
    };
    (@one $core:ty, $message:ident, [$($field:ident)*],) => {
        messages!(@one $core, $message, [$($field)*], Self { $($field),* });
    };
    (@one $core:ty, $message:ident, [$($field:ident)*], $($shape:tt)+) => {
        impl $crate::wire::mirror::Wire<$crate::internal::$message> for $core {
            fn to_wire(&self) -> $crate::internal::$message {
                let $($shape)+ = self;
                $crate::internal::$message { $($field: $field.to_wire()),* }
            }

            fn from_wire(message: $crate::internal::$message) -> kv_core::Result<Self> {
                $(let $field = $crate::wire::mirror::Wire::from_wire(message.$field)?;)*
                Ok($($shape)+)
            }
        }
        $crate::wire::mirror::as_field!($core => $crate::internal::$message);
    };
}

/// `Enum in module { variants }`, for a message with the oneof `kind`.
macro_rules! choices {
    ($($name:ident in $module:ident {
        $($variant:ident $(($only:ident))? $({ $($field:ident),* })?),* $(,)?
    })*) => {$(
        impl $crate::wire::mirror::Wire<$crate::internal::$name> for $name {
            fn to_wire(&self) -> $crate::internal::$name {
                use $crate::internal::$module as nested;
                let kind = match self {$(
                    Self::$variant $(($only))? $({ $($field),* })? => nested::Kind::$variant(
                        $($only.to_wire())? $(nested::$variant { $($field: $field.to_wire()),* })?
                    ),
                )*};
                $crate::internal::$name { kind: Some(kind) }
            }

            fn from_wire(message: $crate::internal::$name) -> kv_core::Result<Self> {
                use $crate::internal::$module as nested;
                use $crate::wire::mirror::{Wire, unknown};
                Ok(match message.kind.ok_or_else(|| unknown(stringify!($name)))? {$(
                    nested::Kind::$variant($($only)? $(nested::$variant { $($field),* })?) => {
                        Self::$variant $((Wire::from_wire($only)?))?
                            $({ $($field: Wire::from_wire($field)?),* })?
                    }
                )*})
            }
        }
        $crate::wire::mirror::as_field!($name => $crate::internal::$name);
    )*};
}

/// `Enum { variants }`, for a protobuf enum.
macro_rules! enums {
    ($($name:ident { $($variant:ident),* $(,)? })*) => {$(
        impl $crate::wire::mirror::Wire<i32> for $name {
            fn to_wire(&self) -> i32 {
                match self {
                    $(Self::$variant => $crate::internal::$name::$variant.into(),)*
                }
            }

            fn from_wire(number: i32) -> kv_core::Result<Self> {
                match number.try_into() {
                    $(Ok($crate::internal::$name::$variant) => Ok(Self::$variant),)*
                    _ => Err($crate::wire::mirror::unknown(stringify!($name))),
                }
            }
        }
    )*};
}

pub(super) use {as_field, choices, enums, messages};
