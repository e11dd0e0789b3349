//! What a node's settings say of its store.

use kv_core::control::IfRestored;

#[derive(Clone, Default, Debug)]
pub struct Settings {
    /// Whether an AAE service follows the change log.
    pub aae_enabled: bool,
    /// Past this size the log is trimmed, whatever its readers still need.
    pub log_bytes_max: u64,
    /// Below this much free disk, new values are refused.
    pub reserve_bytes: u64,
    pub if_restored: IfRestored,
}
