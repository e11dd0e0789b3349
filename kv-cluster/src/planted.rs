//! Known bugs, to show that the simulator finds what it is for. They are compiled only with the
//! `planted-bugs` feature.

/// The one that is switched on.
#[cfg(feature = "planted-bugs")]
pub static CHOSEN: std::sync::OnceLock<String> = std::sync::OnceLock::new();

/// Gives a variable a wrong value.
#[cfg(feature = "planted-bugs")]
#[macro_export]
macro_rules! planted {
    ($bug:expr, let $name:ident = $wrong:expr) => {
        let is_on = $crate::planted::CHOSEN.get().is_some_and(|chosen| *chosen == $bug);
        let $name = if is_on { $wrong } else { $name };
    };
}

/// Does nothing in this build.
#[cfg(not(feature = "planted-bugs"))]
#[macro_export]
macro_rules! planted {
    ($($ignored:tt)*) => {};
}
