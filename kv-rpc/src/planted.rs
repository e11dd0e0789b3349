//! Known bugs, to show that the fault harness finds what it is for. They are compiled only with the
//! `planted-bugs` feature, and `EBB_PLANTED` then names the one to switch on.

#[cfg(all(feature = "planted-bugs", not(debug_assertions)))]
compile_error!("a release must not have planted bugs");

#[cfg(feature = "planted-bugs")]
pub fn is_on(bug: &str) -> bool {
    std::env::var("EBB_PLANTED").is_ok_and(|chosen| chosen == bug)
}

/// Gives a variable a wrong value.
#[cfg(feature = "planted-bugs")]
#[macro_export]
macro_rules! planted {
    ($bug:literal, let $name:ident = $wrong:expr) => {
        let $name = if $crate::planted::is_on($bug) { $wrong } else { $name };
    };
}

/// Does nothing in this build.
#[cfg(not(feature = "planted-bugs"))]
#[macro_export]
macro_rules! planted {
    ($($ignored:tt)*) => {};
}
