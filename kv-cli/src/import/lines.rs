//! A file's lines, whichever way they end.

use std::io::BufRead;

use anyhow::Result;

use crate::exit::bad_input;

/// An exported line has the largest value in base64, and its indexes.
pub const ROW_BYTES_MAX: usize = 2 * kv_core::base::limits::VALUE_BYTES;

pub fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

pub struct Lines<R> {
    pub input: R,
    /// Of the line that was read last.
    pub number: u64,
    row_began: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn after(number: u64, input: R) -> Self {
        Self { input, number, row_began: number }
    }

    /// Adds the next line, with its end, to a row. Says whether there was one.
    pub fn add_to(&mut self, row: &mut Vec<u8>) -> Result<bool> {
        let before = row.len();
        self.number += 1;
        if before == 0 {
            self.row_began = self.number;
        }
        loop {
            let buffer = self.input.fill_buf()?;
            let end = buffer.iter().position(ends_line);
            let taken = end.map_or(buffer.len(), |end| end + 1);
            row.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
            if row.len() > ROW_BYTES_MAX {
                let (line, hint) =
                    (self.row_began, if before > 0 { "; is a quote left open?" } else { "" });
                return Err(bad_input(format!(
                    "line {line}: the row is over the limit of 32 MiB{hint}"
                )));
            }
            if end.is_some() && row.ends_with(b"\r") && self.input.fill_buf()?.starts_with(b"\n") {
                row.push(b'\n');
                self.input.consume(1);
            }
            if end.is_some() || taken == 0 {
                return Ok(row.len() > before);
            }
        }
    }
}
