//! Reads rows from CSV and JSON Lines, as people save them.

use std::io::{BufRead, BufReader, Read};

use anyhow::Result;
use encoding_rs::{Encoding, UTF_8};

use super::fields::Fields;
use super::layout::{FileFormat, Layout, Row};
use super::lines::{Lines, ROW_BYTES_MAX, ends_line};
use crate::exit::bad_input;

/// The header is looked for in this much of the file, below any title.
const PREAMBLE_LINES: u64 = 50;

/// Hands each row to `take` with its line, until that returns false.
pub fn read(
    mut input: impl Read,
    layout: &Layout,
    take: impl FnMut(u64, Row) -> bool,
) -> Result<()> {
    let mut start = Vec::new();
    input.by_ref().take(3).read_to_end(&mut start)?;
    let encoding = Encoding::for_bom(&start).map(|(marked, _)| marked).or(layout.encoding);
    let layout =
        &Layout { encoding: encoding.filter(|&encoding| encoding != UTF_8), ..layout.clone() };
    let mut decoding = encoding_rs_io::DecodeReaderBytesBuilder::new();
    let text = decoding
        .encoding(layout.encoding)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(start.chain(input));

    let (mut lines, mut preamble) =
        (Lines::after(0, BufReader::with_capacity(1 << 16, text)), Vec::new());
    while lines.number < PREAMBLE_LINES && preamble.len() < ROW_BYTES_MAX {
        let mut line = Vec::new();
        lines.add_to(&mut line)?;
        preamble.append(&mut line);
    }
    let is_json_row = |line: &[u8]| {
        layout
            .text(line)
            .is_ok_and(|line| Fields::parse(line).is_ok_and(|row| row.names().count() > 0))
    };
    let format = match (layout.format, preamble.trim_ascii_start()) {
        (_, []) if lines.input.fill_buf()?.is_empty() => {
            return Err(bad_input("the file is empty"));
        }
        (Some(format), _) => format,
        (None, [b'{', ..]) => FileFormat::Jsonl,
        (None, [b'[', rest @ ..]) if rest.trim_ascii_start().starts_with(b"{") => {
            return Err(bad_input(
                "the file is a JSON array; give one object a line, as `jq -c '.[]'` does",
            ));
        }
        (None, [b'[', b'"' | b'0'..=b'9' | b'\r' | b'\n', ..]) if layout.is_list => {
            return Err(bad_input(
                "the file is a JSON array; give one item a line, as `jq -r '.[]'` does",
            ));
        }
        (None, text) if text.split(ends_line).any(is_json_row) => FileFormat::Jsonl,
        (None, _) => FileFormat::Csv,
    };
    match format {
        FileFormat::Jsonl => read_json_lines(preamble.chain(lines.input), layout, take),
        FileFormat::Csv => super::csv::read(&preamble, lines.input, layout, take),
    }
}

fn read_json_lines(
    input: impl BufRead,
    layout: &Layout,
    mut take: impl FnMut(u64, Row) -> bool,
) -> Result<()> {
    let (mut lines, mut line) = (Lines::after(0, input), Vec::new());
    while lines.add_to(&mut line)? {
        let text = line.trim_ascii();
        if !text.is_empty() && !take(lines.number, layout.text(text).map(str::to_owned)) {
            break;
        }
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::import::quoting::Quoting;

    fn rows_with(file: impl AsRef<[u8]>, options: Layout) -> Result<Vec<(u64, Row)>> {
        let layout = Layout { key_fields: vec!["id"], other_fields: vec!["seen_at"], ..options };
        let mut rows = Vec::new();
        read(file.as_ref(), &layout, |line, row| {
            rows.push((line, row));
            true
        })?;
        Ok(rows)
    }

    fn rows(file: impl AsRef<[u8]>) -> Result<Vec<(u64, Row)>> {
        rows_with(file, Layout::default())
    }

    fn seen_at(rows: Vec<(u64, Row)>) -> Vec<String> {
        let value = |json: String| serde_json::from_str::<serde_json::Value>(&json).unwrap();
        rows.into_iter()
            .map(|(_, row)| value(row.unwrap())["seen_at"].as_str().unwrap().to_owned())
            .collect()
    }

    #[test]
    fn a_value_that_lists_the_key_field_is_no_header() {
        assert_eq!(
            seen_at(rows("id,seen_at\na,x;id;seen_at;y\nb,2\n").unwrap()),
            ["x;id;seen_at;y", "2"]
        );
    }

    #[test]
    fn quoted_values_are_read_whole() {
        let file = "id, seen_at\n1, \"a, b\"\n2,\"two\r\nlines, \"\"x\"\"\" \n3, 5\" disk\n4,\"\"\n5,\"a\nb,c\nd,e\"";
        assert_eq!(
            seen_at(rows(file).unwrap()),
            ["a, b", "two\r\nlines, \"x\"", "5\" disk", "", "a\nb,c\nd,e"]
        );
        assert_eq!(
            seen_at(rows("id,seen_at\n1,\"Main St\nParis, France\"\n").unwrap()),
            ["Main St\nParis, France"]
        );
    }

    #[test]
    fn a_stray_quote_swallows_no_row() {
        for (body, cause) in [
            ("a;1\nb;\"open\nc;3\n", "line 3: a quote is never closed"),
            ("a;\"open\nb;2\nc;\"3\"\n", "line 2: a quote is left open"),
            ("a;\"open\nb;2\nc;shut\"\n", "line 2: lines 2 to 4 are either"),
            ("a;\"2 pipes\nb;6\"\n", "line 2: lines 2 to 3 are either"),
        ] {
            for separator in [";", ",", "\t"] {
                let file = format!("id;seen_at\n{body}").replace(';', separator);
                assert!(rows(&file).unwrap_err().to_string().contains(cause), "{file:?}");
                let plain =
                    rows_with(&file, Layout { quoting: Some(Quoting::None), ..Layout::default() });
                let written = body.lines().map(|line| &line[2..]);
                assert_eq!(seen_at(plain.unwrap()), Vec::from_iter(written));
            }
        }
        let many = "c,3\n".repeat(20);
        for file in [
            format!("id,seen_at\na,\"1,2\"\nb,\"5 ft\n{many}d,6\"\n"),
            format!("id,seen_at\nb,\"5 ft\n{many}short\n \nd,6\"\n"),
        ] {
            assert!(rows(&file).unwrap_err().to_string().contains("are either"), "{file:?}");
        }
        let quoted = Layout { quoting: Some(Quoting::Rfc4180), ..Layout::default() };
        assert_eq!(
            seen_at(rows_with("id\tseen_at\na\t\"x\nb\ty\"\n", quoted).unwrap()),
            ["x\nb\ty"]
        );
        let found = rows("id,seen_at\na,\"Big\" Joe\nb,2\n").unwrap();
        assert!(
            found[0].1.as_ref().is_err_and(|error| error.contains("closing quote"))
                && found[1].1.is_ok()
        );
    }

    #[test]
    fn bytes_that_the_encoding_lacks_are_never_replaced() {
        let named = |label: &str| Layout {
            encoding: Encoding::for_label(label.as_bytes()),
            ..Layout::default()
        };
        let latin = b"id,seen_at\na,\xe9\n";
        assert_eq!(seen_at(rows_with(latin, named("windows-1252")).unwrap()), ["é"]);
        for label in ["", "utf-8", "shift_jis"] {
            assert!(rows_with(latin, named(label)).unwrap()[0].1.is_err(), "{label}");
        }
        let marked = "\u{feff}id,seen_at\na,é\u{fffd}\n";
        assert_eq!(seen_at(rows_with(marked, named("windows-1252")).unwrap()), ["é\u{fffd}"]);
        let wide = |last: u16| {
            Vec::from_iter(
                "\u{feff}id,seen_at\na,"
                    .encode_utf16()
                    .chain([last, 10])
                    .flat_map(u16::to_le_bytes),
            )
        };
        assert_eq!(seen_at(rows(wide(0xe9)).unwrap()), ["é"]);
        assert!(rows(wide(0xd800)).unwrap()[0].1.is_err());
    }

    #[test]
    fn files_as_people_save_them_give_the_same_rows() {
        let expected = [r#"{"id":"a","seen_at":"1"}"#, r#"{"id":"b","seen_at":"2"}"#];
        for (file, lines) in [
            ("id,seen_at\na,1\nb,2\n", [2, 3]),
            ("id,seen_at\r\na,1\r\n\r\nb,2", [2, 4]),
            ("id,seen_at\ra,1\rb,2\r", [2, 3]),
            ("id, seen_at\na, 1\nb, 2\n", [2, 3]),
            ("\"id\", \"seen_at\"\n\"a\", \"1\"\n\"b\" , 2\n", [2, 3]),
            ("\"Visits\nid,seen_at\na,1\nb,2\n", [3, 4]),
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
        assert!(
            Fields::parse(found[0].1.as_ref().unwrap())
                .is_err_and(|error| error.contains("not a JSON object"))
        );
        assert_eq!(found[1..], [(2, Ok(r#"{"id":"a"}"#.to_owned()))]);
    }

    #[test]
    fn a_file_that_cannot_be_read_names_the_cause() {
        for (file, cause) in [
            ("", "empty"),
            ("name,seen_at\na,1\n", "--key-field"),
            ("sku,seen_at\na,1\nid,seen_at\n", "--key-field"),
            ("id,when\na,1\n", "no column named seen_at"),
            ("id,seen_at,id\na,1,b\n", "two columns named id"),
            ("[\n {\"id\": 1}\n]", "JSON array"),
        ] {
            let error = rows(file).unwrap_err().to_string();
            assert!(error.contains(cause), "{file:?} gave {error}");
        }
    }
}
