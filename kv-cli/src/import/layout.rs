//! What is known of a file before it is read.

use encoding_rs::{Encoding, UTF_8};

use super::quoting::Quoting;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum FileFormat {
    Csv,
    Jsonl,
}

#[derive(Clone, Default)]
pub struct Layout<'a> {
    pub format: Option<FileFormat>,
    pub quoting: Option<Quoting>,
    pub encoding: Option<&'static Encoding>,
    /// A header has one of these.
    pub key_fields: Vec<&'a str>,
    /// And all of these.
    pub other_fields: Vec<&'a str>,
    /// Whether a file with no header is one column, of the first key field.
    pub is_list: bool,
}

#[derive(Default, clap::Args)]
pub struct SavedAs {
    /// What a quote means in a CSV file [default: rfc4180, but stop at one that may be astray]
    #[arg(long, value_enum)]
    quoting: Option<Quoting>,
    /// The file's encoding, such as windows-1252 [default: UTF-8, or what its byte-order mark says]
    #[arg(long, value_parser = |label: &str| Encoding::for_label(label.as_bytes()).ok_or("unknown encoding"))]
    encoding: Option<&'static Encoding>,
}

impl SavedAs {
    pub fn layout<'a>(&self) -> Layout<'a> {
        Layout { quoting: self.quoting, encoding: self.encoding, ..Layout::default() }
    }
}

/// A row as JSON, or what is wrong with it. A JSON line is kept to the byte.
pub type Row = Result<String, String>;

impl Layout<'_> {
    pub fn garbled(&self) -> String {
        let name = self.encoding.unwrap_or(UTF_8).name();
        format!("it is not {name}; name the file's encoding with --encoding")
    }

    /// The decoder of another encoding marks what it cannot read, and UTF-8 is left as it is.
    pub fn text<'a>(&self, bytes: &'a [u8]) -> Result<&'a str, String> {
        let is_whole =
            |text: &&str| self.encoding.is_none() || !text.contains(char::REPLACEMENT_CHARACTER);
        str::from_utf8(bytes).ok().filter(is_whole).ok_or_else(|| self.garbled())
    }
}
