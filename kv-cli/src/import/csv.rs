//! Finds a CSV file's header, and makes a JSON object of each record below it.

use std::io::{BufRead, Read};

use anyhow::Result;
use serde::Serializer;

use super::fields::is_named;
use super::layout::{Layout, Row};
use super::lines::Lines;
use super::quoting::{Dialect, Record};
use crate::exit::bad_input;

const SEPARATORS: [u8; 4] = *b",;\t|";

struct Header {
    dialect: Dialect,
    names: Vec<String>,
    /// Its last line, and the offset after that.
    end: (u64, usize),
}

/// Each record that some line begins. A title is no CSV, so a quote in it must not matter.
fn candidates<'a>(
    preamble: &'a [u8],
    separator: u8,
    layout: &Layout,
) -> impl Iterator<Item = Header> + 'a {
    let (mut starts, quoting) = (Lines::after(0, preamble), layout.quoting);
    let rests = std::iter::from_fn(move || {
        let rest = Lines::after(starts.number, starts.input);
        starts.add_to(&mut Vec::new()).ok()?.then_some(rest)
    });
    rests.filter_map(move |mut lines| {
        let mut dialect =
            Dialect { separator, quoting, is_spaced: false, columns: 0, has_needed_quotes: false };
        let record = dialect.read(&mut lines).ok()?.filter(|record| record.flaw.is_none())?;
        let name = |name: &Vec<u8>| String::from_utf8_lossy(name).trim().to_owned();
        Some(Header {
            dialect: Dialect {
                is_spaced: record.is_spaced,
                columns: record.fields.len(),
                ..dialect
            },
            names: record.fields.iter().map(name).collect(),
            end: (lines.number, preamble.len() - lines.input.len()),
        })
    })
}

/// The first record that names the key field, under any separator.
fn find_header(preamble: &[u8], layout: &Layout) -> Result<Header> {
    let has = |names: &[String], field: &&str| names.iter().any(|name| is_named(name, field));
    let keyed = |header: &Header| layout.key_fields.iter().any(|field| has(&header.names, field));
    let under = |separator| candidates(preamble, separator, layout);
    let earliest = |header: &Header| (std::cmp::Reverse(header.end), header.names.len());
    let widest = |header: &Header| (header.names.len(), std::cmp::Reverse(header.end));
    // A title does not fill the columns, so below a row that does, the name is just a value.
    let is_a_row = |header: &Header| {
        let mut above = under(header.dialect.separator)
            .take_while(|above| above.end < header.end)
            .last()
            .into_iter();
        header.names.len() > 1
            && above.any(|above| {
                above.names.len() == header.names.len() && !above.names.contains(&String::new())
            })
    };
    let Some(header) = SEPARATORS
        .into_iter()
        .filter_map(|separator| under(separator).find(keyed))
        .max_by_key(earliest)
        .filter(|header| !is_a_row(header))
    else {
        let widest = SEPARATORS
            .into_iter()
            .flat_map(|separator| under(separator).take(5))
            .max_by_key(widest);
        let filled = |row: &Header| row.names.iter().filter(|name| !name.is_empty()).count();
        if let (true, Some(row), [field, ..]) = (layout.is_list, &widest, &layout.key_fields[..])
            && filled(row) <= 1
        {
            let (dialect, names) = (Dialect { columns: 1, ..row.dialect }, vec![field.to_string()]);
            return Ok(Header { dialect, names, end: (0, 0) });
        }
        return Err(bad_input(format!(
            "no header has a column named {}; {} (the file starts: {:.200})",
            layout.key_fields.join(" or "),
            match layout.is_list {
                true => "add one, or put quotes around an item that has a separator in it",
                false => "name the key's column with --key-field",
            },
            widest.map(|row| row.names.join(", ")).unwrap_or_default()
        )));
    };
    let (names, line) = (&header.names, header.end.0);
    // Taking an item for a title would leave it out.
    let is_one_word = |above: Header| matches!(&above.names[..], [text] if !text.is_empty() && !text.contains(' ') && !text.starts_with("sep="));
    let mut above = under(header.dialect.separator).take_while(|above| above.end < header.end);
    let problem = if layout.is_list && names.len() == 1 && above.any(is_one_word) {
        "may be an item, as a line above it may be; begin the file with a header".to_owned()
    } else if names.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
        format!("cannot be read: {}", layout.garbled())
    } else if let Some(missing) = layout.other_fields.iter().find(|field| !has(names, field)) {
        format!("has no column named {missing}; it has {:.400}", names.join(", "))
    } else if let Some(twice) = repeated(names) {
        format!("has two columns named {twice}; rename one")
    } else if layout.is_list && names.len() == 1 {
        // Its one name shows no separator, and keys often have the others in them.
        return Ok(Header { dialect: Dialect { separator: b',', ..header.dialect }, ..header });
    } else {
        return Ok(header);
    };
    Err(bad_input(format!("line {line}: the header {problem}")))
}

fn repeated(names: &[String]) -> Option<&String> {
    let mut seen = std::collections::BTreeSet::new();
    names.iter().find(|name| !name.is_empty() && !seen.insert(*name))
}

pub fn read(
    preamble: &[u8],
    rest: impl BufRead,
    layout: &Layout,
    mut take: impl FnMut(u64, Row) -> bool,
) -> Result<()> {
    let Header { mut dialect, names, end: (line, offset) } = find_header(preamble, layout)?;
    let mut lines = Lines::after(line, preamble[offset..].chain(rest));
    while let Some(record) = dialect.read(&mut lines)? {
        let trimmed = || record.fields.iter().map(|field| field.trim_ascii());
        let is_blank = record.flaw.is_none() && trimmed().all(<[u8]>::is_empty);
        if !is_blank
            && !trimmed().eq(names.iter().map(String::as_bytes))
            && !take(record.line, row(record, &names, layout))
        {
            break;
        }
    }
    Ok(())
}

fn row(Record { fields, flaw, .. }: Record, names: &[String], layout: &Layout) -> Row {
    flaw.map_or(Ok(()), Err)?;
    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    let has_surplus = fields.iter().skip(names.len()).any(|field| !field.trim_ascii().is_empty());
    if fields.len() < named || has_surplus {
        return Err(format!(
            "it has {} fields and the header has {named}; is a separator or quote astray?",
            fields.len()
        ));
    }
    let mut pairs = Vec::with_capacity(names.len());
    for (at, (name, field)) in names.iter().zip(&fields).enumerate() {
        match (name.as_str(), layout.text(field)?) {
            ("", text) if text.trim().is_empty() => {}
            ("", text) => pairs.push((format!("column {}", at + 1).into(), text)),
            (name, text) => pairs.push((std::borrow::Cow::from(name), text)),
        }
    }
    let mut json = Vec::new();
    serde_json::Serializer::new(&mut json).collect_map(pairs).map_err(|error| error.to_string())?;
    String::from_utf8(json).map_err(|error| error.to_string())
}
