//! What is stored under one key, and its bytes.

pub mod address;
pub mod content;
pub mod encoding;
pub mod format1;
pub mod index;
pub mod object;
pub mod pins;
pub mod vector;
