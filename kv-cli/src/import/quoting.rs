//! Splits CSV into records.
//!
//! The csv crate takes any quote as well meant, so a stray one silently makes one value of the rows
//! after it; and it cannot skip a space before a quote.

use std::io::BufRead;

use anyhow::Result;

use super::lines::{Lines, ends_line};
use crate::exit::bad_input;

const ADVICE: &str = "put the value in quotes and double those inside it, or give --quoting none \
                      if the file quotes nothing";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Quoting {
    /// Every value that starts with a quote is quoted, and may span lines
    Rfc4180,
    /// A quote is a character like any other
    None,
}

#[derive(Clone, Copy)]
pub struct Dialect {
    pub separator: u8,
    /// Unless it is given, a quote that may be a stray one is refused.
    pub quoting: Option<Quoting>,
    /// Whether a space follows each separator, and so belongs to it.
    pub is_spaced: bool,
    pub columns: usize,
    /// Whether a value so far shows that the file's writer knows how to quote.
    pub has_needed_quotes: bool,
}

#[derive(Default)]
pub struct Record {
    pub line: u64,
    pub fields: Vec<Vec<u8>>,
    /// Whether each field but the first began with a space.
    pub is_spaced: bool,
    pub flaw: Option<String>,
}

impl Dialect {
    /// Fails where it cannot be told on which line the next record begins.
    pub fn read(&mut self, lines: &mut Lines<impl BufRead>) -> Result<Option<Record>> {
        let mut text = Vec::new();
        if !lines.add_to(&mut text)? {
            return Ok(None);
        }
        let (mut record, mut at) =
            (Record { line: lines.number, is_spaced: true, ..Record::default() }, 0);
        let mut needed_quotes = false;
        loop {
            let spaces = text[at..].iter().take_while(|&&byte| byte == b' ').count();
            let follows_another = !record.fields.is_empty();
            record.is_spaced &= spaces > 0 || !follows_another;
            let mut quoted = None;
            if self.quoting != Some(Quoting::None) && text.get(at + spaces) == Some(&b'"') {
                at += spaces + 1;
                quoted = Some(unquote(&mut text, &mut at, lines, record.line)?);
            }
            let ends_field = |byte: &u8| *byte == self.separator || ends_line(byte);
            let plain = text[at..].split(ends_field).next().unwrap_or_default();
            if let Some(value) = &quoted {
                needed_quotes |= value.iter().any(|byte| ends_field(byte) || *byte == b'"');
                if !plain.trim_ascii().is_empty() {
                    record.flaw =
                        Some(format!("a value goes on after its closing quote; {ADVICE}"));
                }
            }
            let padding = usize::from(self.is_spaced && follows_another && spaces > 0);
            record.fields.push(quoted.unwrap_or_else(|| plain[padding..].to_vec()));
            at += plain.len();
            if text.get(at) != Some(&self.separator) {
                break;
            }
            at += 1;
        }

        let (first, last) = (record.line, lines.number);
        if last > first && record.flaw.is_some() {
            return Err(bad_input(format!(
                "line {first}: a quote is left open, and takes in the lines up to {last}; {ADVICE}"
            )));
        }
        if last > first && self.quoting.is_none() && self.looks_like_rows(&text) {
            return Err(bad_input(format!(
                "line {first}: lines {first} to {last} are either rows with stray quotes or one \
                 row with a quoted value; give --quoting none or --quoting rfc4180"
            )));
        }
        self.has_needed_quotes |= needed_quotes && record.flaw.is_none();
        Ok(Some(record))
    }

    /// A few lines of prose can have the right number of commas by chance, though not of tabs.
    fn looks_like_rows(&self, text: &[u8]) -> bool {
        let lines: Vec<_> = text.split(ends_line).filter(|line| !line.is_empty()).collect();
        let is_row =
            |line: &&&[u8]| line.split(|&byte| byte == self.separator).count() == self.columns;
        let (rows, all) = (lines.iter().filter(is_row).count(), lines.len());
        let has_inch_mark =
            || text.windows(2).any(|pair| pair[0].is_ascii_digit() && pair[1] == b'"');
        match self.separator {
            b'\t' => 2 * rows > all,
            _ if self.has_needed_quotes => all >= 5 && 5 * rows >= 4 * all,
            _ => 2 * rows > all && (rows > 2 || self.columns > 2 || has_inch_mark()),
        }
    }
}

/// Reads from after an opening quote to after its closing one.
fn unquote(
    text: &mut Vec<u8>,
    at: &mut usize,
    lines: &mut Lines<impl BufRead>,
    line: u64,
) -> Result<Vec<u8>> {
    let mut value = Vec::new();
    loop {
        let part = text[*at..].split(|&byte| byte == b'"').next().unwrap_or_default();
        value.extend_from_slice(part);
        *at += part.len();
        if text.len() > *at {
            *at += 1;
            if text.get(*at) != Some(&b'"') {
                return Ok(value);
            }
            value.push(b'"');
            *at += 1;
        } else if !lines.add_to(text)? {
            return Err(bad_input(format!("line {line}: a quote is never closed; {ADVICE}")));
        }
    }
}
