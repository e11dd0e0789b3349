//! Shares a process's file descriptors, so that no number of connections leaves a store without.

use crate::security::Port;

const CONNECTIONS_MAX: u64 = 4096;

/// The limit on open files. Five sixteenths are left for logs, compactions and outgoing calls.
#[derive(Clone, Copy, Debug)]
pub struct Descriptors(pub u64);

impl Descriptors {
    /// With this many, no share is cut.
    pub const AMPLE: Self = Self(16 * CONNECTIONS_MAX);

    /// For each of the three stores.
    pub fn tables(self) -> u32 {
        (self.0 / 12).min(kv_store::OPEN_TABLES_MAX.into()) as u32
    }

    pub(crate) fn connections(self, port: Port) -> usize {
        let share = match port {
            Port::Public => self.0 / 4,
            Port::Cluster => self.0 / 8,
            Port::Http => self.0 / 16,
        };
        share.min(CONNECTIONS_MAX) as usize
    }
}
