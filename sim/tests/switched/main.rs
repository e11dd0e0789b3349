//! The shipped servers on simulated time and disks, joined by a switch that counts and delays calls.
#![expect(clippy::unwrap_used, reason = "these are tests")]

mod scaling;
mod slowness;
mod switch;
mod transfers;
