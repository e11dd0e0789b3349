//! Turns a row into a Put.

use std::collections::BTreeSet;

use proto::v1;

use super::dates::Dates;
use super::fields::{Fields, Scalar, Value};
use crate::exported;
use crate::parse::{self, Index};

const KEY_FIELDS: [&str; 3] = ["key", "id", "_id"];
/// What Redis answers for a key that does not expire.
const NEVER: &str = "-1";

#[derive(Clone, Default, clap::Args)]
pub struct FieldFlags {
    /// The field that holds the key; several are joined with / [default: key, id or _id]
    #[arg(long, value_name = "FIELD")]
    pub key_field: Vec<String>,
    /// The field to store [default: the whole row]
    #[arg(long, value_name = "FIELD")]
    pub value_field: Option<String>,
    /// The field that holds the time that the TTL counts from [default: the time of the import]
    #[arg(long, value_name = "FIELD")]
    pub time_field: Option<String>,
    /// The field that holds the row's own TTL, in seconds or like 15m; empty or -1 for none
    #[arg(long, value_name = "FIELD")]
    pub ttl_field: Option<String>,
    /// The field that holds the time at which the row expires; empty or -1 for none
    #[arg(long, value_name = "FIELD", conflicts_with = "ttl_field")]
    pub expires_field: Option<String>,
    /// A field to index, as FIELD or FIELD:number; may be repeated
    #[arg(long, value_name = "FIELD", value_parser = |text: &str| Ok::<_, String>(Index::from(text)))]
    pub index_field: Vec<Index>,
}

#[derive(Default)]
pub struct Mapping {
    pub fields: FieldFlags,
    pub dates: Dates,
}

/// A field's text without the spaces around it; `None` if there is none.
fn text(name: &str, value: Value) -> Result<Option<String>, String> {
    Ok(match value.scalar().map_err(|problem| format!("{name} {problem}"))? {
        Scalar::Null => None,
        // A JSON number is exact, however it is spelt.
        Scalar::Number(number) if let Ok(whole) = parse::whole_number(&number) => {
            Some(whole.to_string())
        }
        Scalar::Text(text) | Scalar::Number(text) => {
            Some(text.trim().to_owned()).filter(|text| !text.is_empty())
        }
    })
}

/// Like [`text`], for a key or a text term. A fraction has many spellings, and only one would match.
fn exact_text(name: &str, value: Value) -> Result<Option<String>, String> {
    match value.scalar() {
        Ok(Scalar::Number(number)) if number.contains(['.', 'e', 'E']) => {
            Err(format!("{name} is written as a fraction; put it in quotes"))
        }
        _ => text(name, value),
    }
}

fn optional<'a>(row: &Fields<'a>, name: &str) -> Result<Option<Value<'a>>, String> {
    match row.find(name)?[..] {
        [_, _, ..] => Err(format!("{name} has several values")),
        ref found => Ok(found.first().copied()),
    }
}

pub fn listed(names: impl IntoIterator<Item = String>) -> String {
    format!("{:.400}", Vec::from_iter(BTreeSet::from_iter(names)).join(", "))
}

/// The first of these fields that the row has.
fn required<'a, 'n>(row: &Fields<'a>, names: &[&'n str]) -> Result<(&'n str, Value<'a>), String> {
    let found = names
        .iter()
        .find_map(|&name| Some(optional(row, name).transpose()?.map(|value| (name, value))));
    found.unwrap_or_else(|| {
        Err(format!("it has no field named {}; it has {}", names.join(" or "), listed(row.names())))
    })
}

impl FieldFlags {
    /// The fields that the key, or its first part, may be in.
    pub fn key_fields(&self) -> Vec<&str> {
        self.key_field.first().map_or_else(|| KEY_FIELDS.into(), |first| vec![first.as_str()])
    }

    /// Those that any one row may lack, so that a slip in their names would go unnoticed.
    pub fn optional_fields(&self) -> Vec<&str> {
        let indexed = self.index_field.iter().map(|index| &index.name);
        indexed.chain(&self.ttl_field).chain(&self.expires_field).map(String::as_str).collect()
    }

    pub fn other_fields(&self) -> Vec<&str> {
        let needed = self.key_field.iter().skip(1).chain(&self.time_field).chain(&self.value_field);
        needed.map(String::as_str).chain(self.optional_fields()).collect()
    }

    fn key(&self, row: &Fields) -> Result<String, String> {
        let rest = self.key_field.iter().skip(1).map(|name| vec![name.as_str()]);
        let mut parts = Vec::new();
        for (place, names) in (1..).zip(std::iter::once(self.key_fields()).chain(rest)) {
            let (name, value) = required(row, &names)?;
            let part = exact_text(name, value)?.ok_or_else(|| format!("{name} is empty"))?;
            parse::check_not_rounded(&part).map_err(|problem| format!("{name} {problem}"))?;
            if place < self.key_field.len() && part.contains('/') {
                return Err(format!(
                    "{name} has a / in it, so two rows could get one key; make it the last --key-field"
                ));
            }
            parts.push(part);
        }
        Ok(parts.join("/"))
    }

    /// A list's item, which is read as an import's key is. One that could never match is refused.
    pub fn item(names: &[&str], json: &str) -> Result<String, String> {
        let (name, value) = required(&Fields::parse(json)?, names)?;
        let text = exact_text(name, value)?.unwrap_or_default();
        // Pasting, and joining files, leave these at the ends.
        let is_invisible = |c: char| matches!(c, '\u{feff}' | '\u{200b}'..='\u{200f}');
        let item = text.trim_matches(|c| is_invisible(c) || c.is_whitespace());
        let problem = match parse::check_not_rounded(item) {
            Err(problem) => problem,
            _ if item.is_empty() => "is empty; fill it in, or take the row out",
            _ if item.contains('\0') => "has a NUL; name the file's encoding with --encoding",
            _ => return Ok(item.to_owned()),
        };
        Err(format!("{name} {problem}"))
    }

    fn indexes(&self, row: &Fields) -> Result<Vec<v1::IndexEntry>, String> {
        let mut entries = Vec::new();
        for index in &self.index_field {
            for value in row.find(&index.name)?.into_iter().flat_map(Value::items) {
                let term = if index.numeric { text } else { exact_text }(&index.name, value)?;
                entries.extend(term.map(|term| index.entry(&term)).transpose()?);
            }
        }
        Ok(entries)
    }

    /// With its content type.
    fn value(&self, row: &Fields, json: &str) -> Result<(String, &'static str), String> {
        let Some(name) = &self.value_field else {
            return Ok((json.to_owned(), "application/json"));
        };
        let (_, value) = required(row, &[name])?;
        match value.scalar() {
            Ok(Scalar::Null) => Err(format!("{name} is null")),
            Ok(Scalar::Text(text)) if value.json().starts_with('"') => Ok((text, "text/plain")),
            Err(problem) if value.json().starts_with('"') => Err(format!("{name} {problem}")),
            _ => Ok((value.json().to_owned(), "application/json")),
        }
    }
}

fn ttl(text: &str) -> Result<prost_types::Duration, String> {
    match parse::whole_number(text) {
        Ok(1_000_000_000..) => {
            Err(format!("{text} looks like an epoch time; for those, use --expires-field"))
        }
        Ok(seconds @ 1..) => Ok(prost_types::Duration { seconds, nanos: 0 }),
        // Some stores mean "never" by 0, and others "now".
        Ok(_) => Err(format!("{text} is no TTL; leave it empty, or write {NEVER}, for none")),
        Err(_) => parse::span(text).map_err(|problem| format!("{text:.60}: {problem}")),
    }
}

/// A field that may say when the row expires.
fn limit<T>(
    row: &Fields,
    name: &Option<String>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    let Some(name) = name else { return Ok(None) };
    let given = optional(row, name)?.map(|value| text(name, value)).transpose()?.flatten();
    let given = given.filter(|text| parse::whole_number(text) != parse::whole_number(NEVER));
    given.map(|text| parse(&text).map_err(|problem| format!("{name}: {problem}"))).transpose()
}

impl Mapping {
    /// Its bucket is set only if the row names one.
    pub fn request(&self, json: &str) -> Result<v1::PutRequest, String> {
        let (row, flags) = (Fields::parse(json)?, &self.fields);
        if row.has(exported::MARKER) {
            if !flags.other_fields().is_empty() || !flags.key_fields().contains(&"key") {
                return Err(
                    "it is an exported row, which needs no field flags; leave them out".to_owned()
                );
            }
            return exported::Row::request(json, &self.dates);
        }
        let time = |name: &String| {
            let given = text(name, required(&row, &[name])?.1)?
                .ok_or_else(|| format!("{name} is empty"))?;
            self.dates.parse(&given).map_err(|problem| format!("{name}: {problem}"))
        };
        let (key, (value, content_type)) = (flags.key(&row)?, flags.value(&row, json)?);
        Ok(v1::PutRequest {
            key,
            value: value.into(),
            content_type: content_type.to_owned(),
            indexes: flags.indexes(&row)?,
            last_modified: flags.time_field.as_ref().map(time).transpose()?,
            ttl: limit(&row, &flags.ttl_field, ttl)?,
            expires_at: limit(&row, &flags.expires_field, |text| self.dates.parse(text))?,
            ..Default::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        fields: FieldFlags,
    }

    fn put(flags: &str, json: &str) -> Result<v1::PutRequest, String> {
        let Command { fields } =
            Command::parse_from(["import"].into_iter().chain(flags.split_whitespace()));
        Mapping { fields, ..Mapping::default() }.request(json)
    }

    fn terms(put: v1::PutRequest) -> Vec<String> {
        put.indexes.iter().map(|entry| crate::output::term(entry.term.as_ref())).collect()
    }

    #[test]
    fn a_dotted_path_leads_into_objects_and_arrays() {
        let row = r#"{"A": {"b.c": {"Order Id": 7}}, "x.y": "flat", "x": {"y": "nested"}, "items": [{"n": [1, 2]}, {}, {"n": 3}]}"#;
        let found =
            put("--key-field a.b.c.order_id --key-field x.y --index-field items.n:number", row)
                .unwrap();
        assert_eq!(
            (found.key.clone(), terms(found)),
            ("7/flat".to_owned(), ["1", "2", "3"].map(String::from).into())
        );
        assert!(put("--key-field items.n", row).unwrap_err().contains("several"));
        assert!(put("--key-field x.z", row).unwrap_err().contains("items.n, x, x.y"));
        assert!(put("--key-field ID", r#"{"id": 1, "Id": 2}"#).unwrap_err().contains("could be"));
    }

    #[test]
    fn extended_json_is_read_in_each_of_its_forms() {
        for date in [
            r#""2024-01-31T10:00:00.250+0100""#,
            r#"{"$numberLong": "1706691600250"}"#,
            "1706691600250",
        ] {
            let row = format!(
                r#"{{"_id": {{"$oid": "65ba"}}, "at": {{"$date": {date}}}, "n": [{{"$numberLong": "9007199254740993"}}, {{"$numberInt": "5"}}]}}"#
            );
            let found = put("--time-field at --index-field n:number", &row).unwrap();
            assert_eq!(
                (&*found.key, found.last_modified.unwrap().to_string()),
                ("65ba", "2024-01-31T09:00:00.250Z".to_owned())
            );
            assert_eq!(terms(found), ["9007199254740993", "5"]);
        }
        let doubles = put(
            "--time-field at --index-field n:number",
            r#"{"id": 1, "at": 1.706691601E+09, "n": 1.2345678901E+11}"#,
        )
        .unwrap();
        assert_eq!(
            (doubles.last_modified.unwrap().seconds, terms(doubles)),
            (1_706_691_601, vec!["123456789010".to_owned()])
        );
        let early =
            put("--time-field at", r#"{"id": 1, "at": {"$date": {"$numberLong": "-1000"}}}"#);
        assert_eq!(early.unwrap().last_modified.unwrap().seconds, -1);
        assert!(put("", r#"{"_id": {"part": "a"}}"#).unwrap_err().contains("text or a number"));
    }

    #[test]
    fn keys_never_merge() {
        let key = |a: &str, b: &str| {
            put("--key-field a --key-field b", &format!(r#"{{"a": {a}, "b": {b}}}"#))
                .map(|put| put.key)
        };
        assert_eq!(
            key("123456789012345678901", "\"y/z\""),
            Ok("123456789012345678901/y/z".to_owned())
        );
        for refused in ["\"x/y\"", "1.10", "\"1.23457E+11\"", "\"\"", "null"] {
            assert!(key(refused, "\"z\"").is_err(), "{refused}");
        }
    }

    #[test]
    fn a_value_field_is_stored_as_it_was_written() {
        let stored = |value: &str| {
            let put = put("--value-field v", &format!(r#"{{"id": 1, "v": {value}}}"#))?;
            Ok::<_, String>((String::from_utf8(put.value.into()).unwrap(), put.content_type))
        };
        assert_eq!(stored(r#"" a\n""#), Ok((" a\n".to_owned(), "text/plain".to_owned())));
        for json in [r#"{"b": 1.10,  "a": 123456789012345678901}"#, "1.10", "true"] {
            assert_eq!(stored(json), Ok((json.to_owned(), "application/json".to_owned())));
        }
        assert!(stored("null").is_err() && stored(r#""\ud800""#).is_err());
    }

    #[test]
    fn a_ttl_is_seconds_or_a_duration_or_none() {
        let seconds = |ttl: &str| {
            put("--ttl-field t", &format!(r#"{{"id": 1, "t": {ttl}}}"#))
                .map(|put| put.ttl.map(|ttl| ttl.seconds))
        };
        assert!(["900", "\"15m\"", "\"9E+02\""].map(seconds) == [const { Ok(Some(900)) }; 3]);
        assert!(["-1", "null", "\"\""].map(seconds) == [const { Ok(None) }; 3]);
        assert!(["0", "-2", "1798700000", "\"soon\""].map(seconds).iter().all(Result::is_err));
    }
}
