//! Turns a row into a Put.

use proto::v1;
use serde_json::Value;

use super::dates::Dates;
use super::rows::{Row, is_named};
use crate::export;
use crate::parse::{Bucket, Index};

pub struct Mapping {
    pub bucket: Bucket,
    pub key_field: Option<String>,
    pub time_field: Option<String>,
    pub indexes: Vec<Index>,
    pub dates: Dates,
}

fn field<'a>(row: &'a Row, name: &str) -> Option<&'a Value> {
    let loosely =
        || row.fields.iter().find(|(column, _)| is_named(column, name)).map(|(_, value)| value);
    row.fields.get(name).or_else(loosely)
}

/// A field's text without the spaces around it; `None` if there is none.
fn text(name: &str, value: &Value) -> Result<Option<String>, String> {
    match value {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty())),
        Value::Number(_) | Value::Bool(_) => Ok(Some(value.to_string())),
        Value::Array(_) | Value::Object(_) => Err(format!("{name} must be a text or a number")),
    }
}

/// Like [`text`], for a key or a term. A float has lost digits, so two could become one.
fn exact_text(name: &str, value: &Value) -> Result<Option<String>, String> {
    if value.is_f64() {
        return Err(format!("{name} is a fraction or too large a number; put it in quotes"));
    }
    text(name, value)
}

type Reader = fn(&str, &Value) -> Result<Option<String>, String>;

fn required(row: &Row, names: &[&str], read: Reader) -> Result<String, String> {
    let found = names.iter().find_map(|name| Some((name, field(row, name)?)));
    let (name, value) =
        found.ok_or_else(|| format!("it has no field named {}", names.join(" or ")))?;
    read(name, value)?.ok_or_else(|| format!("{name} is empty"))
}

impl Mapping {
    pub fn key_fields(&self) -> Vec<&str> {
        self.key_field.as_deref().map_or_else(|| vec!["key", "id"], |field| vec![field])
    }

    pub fn other_fields(&self) -> Vec<&str> {
        self.time_field
            .iter()
            .chain(self.indexes.iter().map(|index| &index.name))
            .map(String::as_str)
            .collect()
    }

    pub fn request(&self, row: &Row) -> Result<v1::PutRequest, String> {
        if row.fields.contains_key(export::MARKER) {
            return export::Line::request(&row.json, &self.bucket);
        }
        let time = |name: &String| {
            self.dates
                .parse(&required(row, &[name], text)?)
                .map_err(|error| format!("{name}: {error}"))
        };
        let mut indexes = Vec::new();
        for index in &self.indexes {
            let values = match field(row, &index.name) {
                Some(Value::Array(values)) => values.as_slice(),
                value => value.map_or(&[][..], std::slice::from_ref),
            };
            let read: Reader = if index.numeric { text } else { exact_text };
            for value in values {
                indexes
                    .extend(read(&index.name, value)?.map(|term| index.entry(&term)).transpose()?);
            }
        }
        Ok(v1::PutRequest {
            bucket_type: self.bucket.bucket_type.clone(),
            bucket: self.bucket.name.clone(),
            key: required(row, &self.key_fields(), exact_text)?,
            value: row.json.clone().into(),
            content_type: "application/json".to_owned(),
            indexes,
            last_modified: self.time_field.as_ref().map(time).transpose()?,
            ..Default::default()
        })
    }
}
