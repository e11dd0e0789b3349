//! Tells damage from passing trouble. RocksDB gives the system's error only as text.

use kv_core::{Error, Reason};
use rocksdb::ErrorKind;

/// A file that fails for one of these causes is as good as ever.
const SHORTAGES: [&str; 4] =
    ["Too many open files", "Cannot allocate memory", "No space left", "quota exceeded"];
/// What RocksDB was doing, if it was getting at a file that it had written before.
const READING: [&str; 6] = [
    "for random read",
    "for sequentially reading",
    "While pread",
    "While reading",
    "while stat a file",
    "does not exist",
];

fn reason(kind: &ErrorKind, message: &str, otherwise: Reason) -> Reason {
    let names_any = |words: &[&str]| words.iter().any(|word| message.contains(word));
    // Wrong permissions come from how the node is run, and would be wrong on a new store too.
    let is_passing = names_any(&SHORTAGES) || message.contains("Permission denied");
    let is_unreadable = *kind == ErrorKind::IOError && names_any(&READING);
    if !is_passing && (*kind == ErrorKind::Corruption || is_unreadable) {
        Reason::Corrupt
    } else {
        otherwise
    }
}

fn failure(error: &rocksdb::Error, otherwise: Reason) -> Error {
    reason(&error.kind(), error.as_ref(), otherwise).because(format!("storage failed: {error}"))
}

pub fn failed(error: rocksdb::Error) -> Error {
    failure(&error, Reason::Internal)
}

/// Nothing has changed, so another replica may be asked.
pub fn read_failed(error: rocksdb::Error) -> Error {
    failure(&error, Reason::Overloaded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unreadable_file_is_damage_and_a_shortage_is_not() {
        let of = |kind, message| reason(&kind, message, Reason::Overloaded);
        for damage in [
            "IO error: No such file or directory: While open a file for random read: 9.sst: No such file or directory",
            "IO error: While pread offset 0 len 53: 9.sst: Input/output error",
        ] {
            assert_eq!(of(ErrorKind::IOError, damage), Reason::Corrupt, "{damage}");
        }
        let no_descriptor =
            "IO error: While open a file for random read: 9.sst: Too many open files";
        for passing in
            [no_descriptor, "IO error: While lock file: LOCK: Resource temporarily unavailable"]
        {
            assert_eq!(of(ErrorKind::IOError, passing), Reason::Overloaded, "{passing}");
        }
        // An open that cannot read a table calls that corruption, whatever the cause.
        assert_eq!(of(ErrorKind::Corruption, no_descriptor), Reason::Overloaded);
        assert_eq!(
            of(ErrorKind::Corruption, "Corruption: block checksum mismatch"),
            Reason::Corrupt
        );
    }
}
