//! Finds what a flag names in a row. Values stay as they were written, so no number loses a digit.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::dates::{Dates, EpochUnit};

/// Deeper than this, no field is suggested.
const NAMES_DEPTH: usize = 4;

fn plain(name: &str) -> impl Iterator<Item = char> {
    name.trim()
        .chars()
        .flat_map(char::to_lowercase)
        .map(|c| if c == ' ' || c == '-' { '_' } else { c })
}

/// Whether a column is the field that a flag names, whatever its case and spacing.
pub fn is_named(column: &str, field: &str) -> bool {
    column == field || plain(column).eq(plain(field))
}

/// The members of a JSON object.
pub struct Fields<'a>(BTreeMap<String, &'a RawValue>);

#[derive(Clone, Copy)]
pub struct Value<'a>(&'a RawValue);

/// A value that holds no other.
pub enum Scalar {
    Null,
    Text(String),
    /// As it is written.
    Number(String),
}

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str) -> Result<Self, String> {
        serde_json::from_str(json).map(Self).map_err(|error| {
            format!("it is not a JSON object on one line (see column {})", error.column())
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    fn member(&self, name: &str) -> Result<Option<Value<'a>>, String> {
        if let Some(exact) = self.0.get(name) {
            return Ok(Some(Value(exact)));
        }
        let mut alike = self.0.iter().filter(|(member, _)| is_named(member, name));
        match (alike.next(), alike.next()) {
            (Some((one, _)), Some((other, _))) => {
                Err(format!("{name} could be {one} or {other}; spell it exactly"))
            }
            (only, _) => Ok(only.map(|(_, value)| Value(value))),
        }
    }

    /// The values at a dotted path, which leads into each item of an array. A name that has a dot
    /// in it comes first.
    pub fn find(&self, path: &str) -> Result<Vec<Value<'a>>, String> {
        if let Some(value) = self.member(path)? {
            return Ok(vec![value]);
        }
        let mut found = Vec::new();
        for (dot, _) in path.match_indices('.') {
            let items = self.member(&path[..dot])?.into_iter().flat_map(Value::items);
            for inner in items.filter_map(Value::fields) {
                found.extend(inner.find(&path[dot + 1..])?);
            }
        }
        Ok(found)
    }

    /// The path of each field.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.names_to(NAMES_DEPTH).into_iter()
    }

    fn names_to(&self, depth: usize) -> Vec<String> {
        let mut names = Vec::new();
        for (name, &value) in &self.0 {
            names.push(name.clone());
            let inner = Value(value).items().into_iter().next().and_then(Value::fields);
            let inner =
                inner.filter(|_| depth > 1).into_iter().flat_map(|inner| inner.names_to(depth - 1));
            names.extend(
                inner
                    .filter(|inner| !inner.starts_with('$'))
                    .map(|inner| format!("{name}.{inner}")),
            );
        }
        names
    }
}

impl<'a> Value<'a> {
    pub fn json(self) -> &'a str {
        self.0.get()
    }

    /// An array's items, or else the value itself.
    pub fn items(self) -> Vec<Self> {
        let items = self
            .json()
            .starts_with('[')
            .then(|| serde_json::from_str::<Vec<&RawValue>>(self.json()).ok());
        items.flatten().map_or_else(|| vec![self], |items| items.into_iter().map(Self).collect())
    }

    fn fields(self) -> Option<Fields<'a>> {
        Fields::parse(self.json()).ok()
    }

    /// Takes off the wrappers of MongoDB's Extended JSON, which nest two deep at most.
    pub fn scalar(self) -> Result<Scalar, String> {
        self.unwrapped(2)
    }

    fn unwrapped(self, depth: usize) -> Result<Scalar, String> {
        let json = self.json();
        let wrapper = || self.fields().filter(|only| only.0.len() == 1 && depth > 0)?.0.pop_first();
        let not_scalar = || "must be a text or a number".to_owned();
        match json.bytes().next() {
            Some(b'n') => Ok(Scalar::Null),
            Some(b't' | b'f') => Ok(Scalar::Text(json.to_owned())),
            Some(b'"') => serde_json::from_str(json)
                .map(Scalar::Text)
                .map_err(|_| "is not valid Unicode".to_owned()),
            Some(b'[' | b'{') => {
                let (kind, inner) = wrapper().ok_or_else(not_scalar)?;
                match (kind.as_str(), Self(inner).unwrapped(depth - 1)?) {
                    ("$oid", id @ Scalar::Text(_)) => Ok(id),
                    (
                        "$numberLong" | "$numberInt" | "$numberDouble" | "$numberDecimal",
                        Scalar::Text(number) | Scalar::Number(number),
                    ) => Ok(Scalar::Number(number)),
                    ("$date", Scalar::Text(time) | Scalar::Number(time)) => {
                        let time =
                            Dates { unit: Some(EpochUnit::Ms), ..Dates::default() }.parse(&time)?;
                        Ok(Scalar::Text(time.to_string()))
                    }
                    _ => Err(not_scalar()),
                }
            }
            _ => Ok(Scalar::Number(json.to_owned())),
        }
    }
}
