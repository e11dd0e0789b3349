//! Where backups and ledgers are kept.

use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::{Reason, Result, ensure};

const S3: &str = "s3://";

/// An absolute directory, or `s3://BUCKET/PREFIX`. Equal places have equal texts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place(String);

impl std::str::FromStr for Place {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        limits::at_most("the place's length in bytes", text.len(), limits::KEY_BYTES)?;
        ensure!(
            !text.contains(char::is_control),
            InvalidArgument,
            "{text:?} has a control character"
        );
        let in_s3 = text.split_at_checked(S3.len()).filter(|(it, _)| it.eq_ignore_ascii_case(S3));
        let neither = || {
            Reason::InvalidArgument.because(format!(
                "{text:?} must be s3://BUCKET/PREFIX or an absolute path, as the storage nodes see it"
            ))
        };
        let (root, path) = match in_s3 {
            Some((_, path)) => (S3, path),
            None => ("/", text.strip_prefix('/').ok_or_else(neither)?),
        };
        let mut names = Vec::new();
        for name in path.split('/') {
            match name {
                "" | "." => {}
                ".." => drop(names.pop()),
                name => names.push(name),
            }
        }
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        ensure!(
            root != S3 || names.first().is_some_and(|bucket| bucket.chars().all(is_plain)),
            InvalidArgument,
            "{text:?} names no bucket; write s3://BUCKET/PREFIX, and set the server in s3.endpoint"
        );
        Ok(Self(format!("{root}{}", names.join("/"))))
    }
}

impl Default for Place {
    fn default() -> Self {
        Self("/".to_owned())
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Place {
    /// The S3 bucket, if it is in one, and the path.
    pub fn split(&self) -> (Option<&str>, &str) {
        let Some(rest) = self.0.strip_prefix(S3) else { return (None, &self.0) };
        let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
        (Some(bucket), path)
    }

    pub fn is_in_s3(&self) -> bool {
        self.split().0.is_some()
    }

    pub fn name(&self) -> &str {
        self.split().1.rsplit('/').next().unwrap_or_default()
    }

    /// That of a root is itself.
    pub fn parent(&self) -> Self {
        let rest = &self.0[..self.0.len() - self.name().len()];
        Self(rest.strip_suffix('/').filter(|it| !it.is_empty()).unwrap_or(rest).to_owned())
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.child("").0.starts_with(&other.child("").0)
    }

    pub fn child(&self, name: &str) -> Self {
        Self(format!("{}/{name}", self.0.trim_end_matches('/')))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum WhichLedger {
    /// For a new backup, that in its parent; for a restore, the one that its manifest names.
    #[default]
    Own,
    At(Place),
    Without,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_has_one_spelling_and_a_parent() {
        for (given, place, parent) in [
            ("/a//b/./c/../d/", "/a/b/d", "/a/b"),
            ("/a", "/a", "/"),
            ("/..", "/", "/"),
            ("S3://bucket/a/", "s3://bucket/a", "s3://bucket"),
            ("s3://bucket", "s3://bucket", "s3://bucket"),
        ] {
            let given: Place = given.parse().unwrap();
            assert_eq!([&given.0, &given.parent().0], [place, parent]);
            assert_eq!(given.child("x").parent(), given);
        }
        for bad in ["", "a/b", "s3://", "s3://host:9000/bucket", "gs://bucket", "/a\nb", "é3://b"]
        {
            assert!(bad.parse::<Place>().is_err(), "{bad}");
        }
    }
}
