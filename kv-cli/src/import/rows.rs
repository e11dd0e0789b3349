//! Reads rows from CSV and JSON Lines, as people save them.

use std::io::{BufRead, BufReader, Cursor, Read};

use anyhow::Result;
use serde_json::{Map, Value};

use crate::exit::bad_input;

/// The header is looked for in this much of the file, below any title.
const PREAMBLE_LINES: usize = 50;
/// An exported line has the largest value in base64, and its indexes.
const LINE_BYTES_MAX: u64 = 2 * kv_core::limits::VALUE_BYTES as u64;
const SEPARATORS: [u8; 4] = *b",;\t|";
const NOT_UTF8: &str = "it is not UTF-8; name the file's encoding with --encoding";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum FileFormat {
    Csv,
    Jsonl,
}

pub struct Layout<'a> {
    pub format: Option<FileFormat>,
    /// A header has one of these.
    pub key_fields: Vec<&'a str>,
    /// And all of these.
    pub other_fields: Vec<&'a str>,
}

pub struct Row {
    pub fields: Map<String, Value>,
    /// What is stored. A JSON line is kept to the byte, so that no number loses a digit.
    pub json: String,
}

/// Whether a column is the field that a flag names, whatever its case and spacing.
pub fn is_named(column: &str, field: &str) -> bool {
    let plain = |name: &str| name.trim().to_lowercase().replace([' ', '-'], "_");
    column == field || plain(column) == plain(field)
}

fn read_line(input: &mut impl BufRead, number: u64) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    input.take(LINE_BYTES_MAX + 1).read_until(b'\n', &mut line)?;
    if line.len() as u64 > LINE_BYTES_MAX {
        return Err(bad_input(format!("line {number} is over the limit of 32 MiB")));
    }
    Ok(line)
}

/// Hands each row, or what is wrong with it, to `take` with its line, until that returns false.
pub fn read(
    input: impl Read,
    layout: &Layout,
    take: impl FnMut(u64, Result<Row, String>) -> bool,
) -> Result<()> {
    let (mut input, mut preamble) = (BufReader::new(input), Vec::new());
    for number in 1..=PREAMBLE_LINES as u64 {
        preamble.extend(read_line(&mut input, number)?);
        if preamble.len() as u64 > LINE_BYTES_MAX {
            break;
        }
    }
    let format = match (layout.format, preamble.trim_ascii_start()) {
        (_, []) => return Err(bad_input("the file is empty")),
        (Some(format), _) => format,
        (None, [b'{', ..]) => FileFormat::Jsonl,
        (None, [b'[', rest @ ..]) if rest.trim_ascii_start().starts_with(b"{") => {
            return Err(bad_input(
                "the file is a JSON array; give one object a line, as `jq -c '.[]'` does",
            ));
        }
        (None, text) if text.split(|&byte| byte == b'\n').any(is_json_row) => FileFormat::Jsonl,
        (None, _) => FileFormat::Csv,
    };
    match format {
        FileFormat::Jsonl => read_json_lines(Cursor::new(preamble).chain(input), take),
        FileFormat::Csv => {
            let header = find_header(&preamble, layout)?;
            read_csv(Cursor::new(preamble).chain(input), &header, take)
        }
    }
}

fn is_json_row(line: &[u8]) -> bool {
    serde_json::from_slice::<Map<_, _>>(line).is_ok_and(|fields| !fields.is_empty())
}

fn read_json_lines(
    mut input: impl BufRead,
    mut take: impl FnMut(u64, Result<Row, String>) -> bool,
) -> Result<()> {
    let parse = |line: &[u8]| {
        let json = std::str::from_utf8(line).map_err(|_| NOT_UTF8)?.to_owned();
        let invalid = |error: serde_json::Error| {
            format!("it is not a JSON object on one line (see column {})", error.column())
        };
        Ok(Row { fields: serde_json::from_str(&json).map_err(invalid)?, json })
    };
    for number in 1.. {
        let line = read_line(&mut input, number)?;
        if line.is_empty()
            || !(line.trim_ascii().is_empty() || take(number, parse(line.trim_ascii())))
        {
            break;
        }
    }
    Ok(())
}

struct Header {
    separator: u8,
    /// Whether a space follows each separator, and so belongs to it.
    is_spaced: bool,
    /// The number of records above it.
    place: usize,
    names: Vec<String>,
}

fn csv_reader<R: Read>(input: R, separator: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(input)
}

/// The first row that names the key field, under the separator that gives it most columns.
fn find_header(preamble: &[u8], layout: &Layout) -> Result<Header> {
    let has = |names: &[String], field: &&str| names.iter().any(|name| is_named(name, field));
    let under = |separator| {
        let records = csv_reader(preamble, separator)
            .into_byte_records()
            .map_while(Result::ok)
            .take(PREAMBLE_LINES);
        let name = |name: &[u8]| String::from_utf8_lossy(name).trim().to_owned();
        records.enumerate().map(move |(place, record)| Header {
            separator,
            is_spaced: record.iter().skip(1).all(|name| name.starts_with(b" ")),
            place,
            names: record.iter().map(name).collect(),
        })
    };
    let keyed = |header: &Header| layout.key_fields.iter().any(|field| has(&header.names, field));
    let best = |header: &Header| (header.names.len(), std::cmp::Reverse(header.place));
    let Some(header) = SEPARATORS
        .into_iter()
        .filter_map(|separator| under(separator).find(keyed))
        .max_by_key(best)
    else {
        let widest =
            SEPARATORS.into_iter().flat_map(|separator| under(separator).take(5)).max_by_key(best);
        return Err(bad_input(format!(
            "no header has a column named {}; name the key's column with --key-field (the file starts: {:.200})",
            layout.key_fields.join(" or "),
            widest.map(|row| row.names.join(", ")).unwrap_or_default()
        )));
    };
    let names = &header.names;
    if let Some(missing) = layout.other_fields.iter().find(|field| !has(names, field)) {
        return Err(bad_input(format!(
            "the header has no column named {missing}; it has {:.400}",
            names.join(", ")
        )));
    }
    if names.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
        return Err(bad_input(format!("the header cannot be read: {NOT_UTF8}")));
    }
    match names
        .iter()
        .enumerate()
        .find(|(at, name)| !name.is_empty() && names[..*at].contains(name))
    {
        Some((_, twice)) => {
            Err(bad_input(format!("the header has two columns named {twice}; rename one")))
        }
        None => Ok(header),
    }
}

fn read_csv(
    input: impl Read,
    header: &Header,
    mut take: impl FnMut(u64, Result<Row, String>) -> bool,
) -> Result<()> {
    // The limit is renewed for each record, so a quote that never closes cannot fill the memory.
    let mut reader = csv_reader(LineCounter::new(input).take(LINE_BYTES_MAX), header.separator);
    let mut record = csv::ByteRecord::new();
    for place in 0.. {
        let offset = reader.position().byte();
        if !reader.read_byte_record(&mut record)? {
            break;
        }
        let is_cut_off = reader.get_ref().limit() == 0;
        reader.get_mut().set_limit(LINE_BYTES_MAX);
        let line = reader.get_mut().get_mut().line_of_text_from(offset);
        if is_cut_off {
            return Err(bad_input(format!(
                "the row at line {line} is over 32 MiB; is a quote left open?"
            )));
        }
        let is_blank = record.iter().all(|field| field.trim_ascii().is_empty());
        let is_header =
            record.iter().map(<[u8]>::trim_ascii).eq(header.names.iter().map(String::as_bytes));
        if place > header.place && !is_blank && !is_header && !take(line, csv_row(&record, header))
        {
            break;
        }
    }
    Ok(())
}

fn csv_row(record: &csv::ByteRecord, header: &Header) -> Result<Row, String> {
    let names = &header.names;
    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    let has_surplus = record.iter().skip(names.len()).any(|field| !field.trim_ascii().is_empty());
    if record.len() < named || has_surplus {
        return Err(format!(
            "it has {} fields and the header has {named}; is a separator or quote astray?",
            record.len()
        ));
    }
    let mut fields = Map::new();
    for (at, (name, field)) in names.iter().zip(record).enumerate() {
        let text = std::str::from_utf8(field).map_err(|_| NOT_UTF8)?;
        let text = text.strip_prefix(' ').filter(|_| header.is_spaced && at > 0).unwrap_or(text);
        match name.as_str() {
            "" if text.trim().is_empty() => None,
            "" => fields.insert(format!("column {}", at + 1), text.into()),
            name => fields.insert(name.to_owned(), text.into()),
        };
    }
    Ok(Row { json: serde_json::to_string(&fields).map_err(|error| error.to_string())?, fields })
}

/// Knows on which line each line of text began. The csv crate's own count is that of the end of
/// the previous record, which is wrong after a blank line or a CRLF.
struct LineCounter<R> {
    input: R,
    offset: u64,
    line: u64,
    previous: u8,
    /// The offset and number of each line that is not empty, from the current record on.
    starts: std::collections::VecDeque<(u64, u64)>,
}

impl<R> LineCounter<R> {
    fn new(input: R) -> Self {
        Self { input, offset: 0, line: 1, previous: b'\n', starts: Default::default() }
    }

    fn line_of_text_from(&mut self, offset: u64) -> u64 {
        while self.starts.pop_front_if(|(start, _)| *start < offset).is_some() {}
        self.starts.front().map_or(self.line, |(_, line)| *line)
    }
}

impl<R: Read> Read for LineCounter<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.input.read(buffer)?;
        for &byte in &buffer[..count] {
            match (self.previous, byte) {
                (b'\r', b'\n') => {}
                (_, b'\r' | b'\n') => self.line += 1,
                (b'\r' | b'\n', _) => self.starts.push_back((self.offset, self.line)),
                _ => {}
            }
            (self.previous, self.offset) = (byte, self.offset + 1);
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(file: impl AsRef<[u8]>) -> Result<Vec<(u64, Result<String, String>)>> {
        let layout = Layout { format: None, key_fields: vec!["id"], other_fields: vec!["seen_at"] };
        let mut rows = Vec::new();
        read(file.as_ref(), &layout, |line, row| {
            rows.push((line, row.map(|row| row.json)));
            true
        })?;
        Ok(rows)
    }

    #[test]
    fn files_as_people_save_them_give_the_same_rows() {
        let expected = [r#"{"id":"a","seen_at":"1"}"#, r#"{"id":"b","seen_at":"2"}"#];
        for (file, lines) in [
            ("id,seen_at\na,1\nb,2\n", [2, 3]),
            ("id,seen_at\r\na,1\r\n\r\nb,2", [2, 4]),
            ("id,seen_at\ra,1\rb,2\r", [2, 3]),
            ("id, seen_at\na, 1\nb, 2\n", [2, 3]),
            ("sep=;\nid;seen_at\na;1\n;\nb;2\n", [3, 5]),
            ("Visits, by id\n\nid\tseen_at\t\na\t1\t\nb\t2\t\n", [4, 5]),
            ("\"id\", seen_at\n\"a\",\"1\"\nid,seen_at\nb,2\n", [2, 4]),
            ("{\"id\":\"a\",\"seen_at\":\"1\"}\r\n\n{\"id\":\"b\",\"seen_at\":\"2\"}", [1, 3]),
        ] {
            let wanted: Vec<_> =
                lines.into_iter().zip(expected.map(|json| Ok(json.to_owned()))).collect();
            assert_eq!(rows(file).unwrap(), wanted, "{file:?}");
        }
    }

    #[test]
    fn a_space_that_the_header_lacks_is_part_of_the_value() {
        let kept = r#"{"id":"a","seen_at":" 1"}"#.to_owned();
        assert_eq!(rows("id,seen_at\na, 1\n").unwrap(), [(2, Ok(kept))]);
    }

    #[test]
    fn a_bad_row_is_named_by_its_line_and_the_rest_are_read() {
        let found =
            rows(b"id,seen_at\n\"two\nlines\",1\nshort\nx,1,surplus\n\xe9,1\nok,2\n").unwrap();
        let lines: Vec<_> = found.iter().map(|(line, row)| (*line, row.is_ok())).collect();
        assert_eq!(lines, [(2, true), (4, false), (5, false), (6, false), (7, true)]);
    }

    #[test]
    fn a_title_above_json_lines_is_a_bad_row_and_not_a_header() {
        let found = rows("# visits\n{\"id\":\"a\"}\n").unwrap();
        assert!(found[0].1.as_ref().is_err_and(|error| error.contains("not a JSON object")));
        assert_eq!(found[1..], [(2, Ok(r#"{"id":"a"}"#.to_owned()))]);
    }

    #[test]
    fn a_file_that_cannot_be_read_names_the_cause() {
        for (file, cause) in [
            ("", "empty"),
            ("name,seen_at\na,1\n", "--key-field"),
            ("id,when\na,1\n", "no column named seen_at"),
            ("id,seen_at,id\na,1,b\n", "two columns named id"),
            ("[\n {\"id\": 1}\n]", "JSON array"),
        ] {
            let error = rows(file).unwrap_err().to_string();
            assert!(error.contains(cause), "{file:?} gave {error}");
        }
    }
}
