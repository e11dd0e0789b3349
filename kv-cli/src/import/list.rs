//! Reads a list of keys or terms: one on each line, or a column of any file that can be imported.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use kv_core::base::limits;

use super::layout::{Layout, Row, SavedAs};
use super::records::FieldFlags;
use super::rows;
use super::source::Source;
use crate::exit::bad_input;

/// The items under the first of `fields` that the file has. One bad row fails it all.
pub fn read<T: Ord>(
    path: &Path,
    saved: &SavedAs,
    fields: &[&str],
    parse: impl Fn(String) -> Result<T, String>,
) -> Result<BTreeSet<T>> {
    let layout = Layout { key_fields: fields.to_vec(), is_list: true, ..saved.layout() };
    let (mut items, mut problem) = (BTreeSet::new(), None);
    let take = |line, row: Row| {
        let item = row.and_then(|json| parse(FieldFlags::item(fields, &json)?));
        match item {
            Ok(item) => drop(items.insert(item)),
            Err(cause) => problem = Some(format!("line {line}: {cause}")),
        }
        if items.len() > limits::LISTED {
            problem = Some(format!("it lists over {} items; split it", limits::LISTED));
        }
        problem.is_none()
    };
    let read = rows::read(Source::open(path, &layout, &[])?.input, &layout, take);
    let problem = problem.or_else(|| items.is_empty().then(|| "it lists nothing".to_owned()));
    read.and_then(|()| problem.map_or(Ok(items), |problem| Err(bad_input(problem))))
        .with_context(|| path.display().to_string())
        .inspect(|items| eprintln!("Read {}.", crate::output::count(items.len() as u64, "item")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(file: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let saved = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&saved, file).unwrap();
        let items = read(saved.path(), &SavedAs::default(), &["email"], Ok);
        items.map(Vec::from_iter).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_list_is_the_same_however_it_was_saved() {
        for file in [
            "a@x\nb@x",
            "\u{feff}a@x\r\n\r\n b@x \r\na@x\r\n",
            "\"a@x\";;\n;;\nb@x;;\n",
            "Email\na@x\nb@x\n",
            "Erasure requests\n\nemail\na@x\nb@x\n",
            "name;EMAIL\n\"Doe; Jo\";a@x\n;\nBo;b@x\n",
            "sep=;\nemail\na@x\nb@x\n",
            "\u{feff}a@x\u{a0}\r\n\u{feff}\u{200b}b@x\r\n",
            "{\"email\": \"a@x\"}\n{\"email\": \"b@x\"}\n",
        ] {
            assert_eq!(listed(file), Ok(vec!["a@x".to_owned(), "b@x".to_owned()]), "{file:?}");
        }
    }

    #[test]
    fn under_a_header_an_item_may_have_a_bar_in_it() {
        assert_eq!(listed("email\nauth0|1\n"), Ok(vec!["auth0|1".to_owned()]));
    }

    #[test]
    fn a_list_that_could_lose_an_item_is_refused() {
        for (file, cause) in [
            ("", "empty"),
            ("email\n\n", "lists nothing"),
            ("Jo,a@x\nAl,b@x\n", "no header"),
            ("a@x\nemail\nb@x\n", "may be an item"),
            ("1.23457E+11\n", "rounded"),
            ("name,email\nJo,a@x\nAl,\n", "line 3: email is empty"),
            ("a\0@\0x\0\n\0", "--encoding"),
            ("[\"a@x\",\"b@x\"]", "array"),
        ] {
            let refusal = listed(file).unwrap_err();
            assert!(refusal.contains(cause), "{file:?}: {refusal}");
        }
    }
}
