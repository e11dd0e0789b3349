//! This process's random numbers.

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub struct Random(Mutex<StdRng>);

impl Random {
    #[expect(clippy::disallowed_methods, reason = "the one place that asks the system")]
    pub fn from_system() -> Self {
        Self(Mutex::new(StdRng::from_rng(&mut rand::rng())))
    }

    pub fn seeded(seed: u64) -> Self {
        Self(Mutex::new(StdRng::seed_from_u64(seed)))
    }

    pub fn number(&self) -> u64 {
        self.0.lock().random()
    }

    /// From 0 up to 1, which it never is.
    pub fn fraction(&self) -> f64 {
        self.0.lock().random()
    }
}
