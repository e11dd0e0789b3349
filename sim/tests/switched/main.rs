//! The shipped servers on simulated time and disks, joined by a switch that counts and delays calls.
#![expect(clippy::unwrap_used, reason = "these are tests")]

mod clocks;
mod scaling;
mod slowness;
mod strikes;
mod switch;
mod transfers;
