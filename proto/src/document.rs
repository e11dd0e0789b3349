//! Metadata inside internal messages.

use kv_core::{Reason, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::internal::Document;

impl Document {
    pub fn of(value: &impl Serialize) -> Self {
        Self { json: serde_json::to_vec(value).expect("metadata has only string keys").into() }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.json).map_err(|error| {
            Reason::Corrupt.because(format!("metadata cannot be decoded: {error}"))
        })
    }

    /// Parses a field. One that is absent reads as `null`, which only an `Option` accepts.
    pub fn field<T: DeserializeOwned>(field: &Option<Self>) -> Result<T> {
        field.as_ref().unwrap_or(&Self { json: "null".into() }).parse()
    }
}
