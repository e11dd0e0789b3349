//! The values that flags take.

use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use kv_core::base::limits::DAY;
use kv_core::records::address::DEFAULT_TYPE;
use proto::time::from_duration;
use proto::v1;

use crate::import::dates::Dates;

type Parsed<T> = Result<T, String>;

/// `TYPE/BUCKET`, or `BUCKET` of the default type.
#[derive(Clone, Debug, Default)]
pub struct Bucket {
    pub bucket_type: String,
    pub name: String,
}

impl std::str::FromStr for Bucket {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let (bucket_type, name) = text.split_once('/').unwrap_or((DEFAULT_TYPE, text));
        if bucket_type.is_empty() || name.is_empty() {
            return Err("name a bucket as TYPE/BUCKET or BUCKET".to_owned());
        }
        Ok(Self { bucket_type: bucket_type.to_owned(), name: name.to_owned() })
    }
}

/// One bucket, or with `--all-buckets` a whole type.
#[derive(Clone, Debug, clap::Args)]
pub struct Buckets {
    /// TYPE/BUCKET or BUCKET; with --all-buckets, a type
    #[arg(value_name = "BUCKET")]
    pub name: String,
    /// Every bucket of the type
    #[arg(long)]
    pub all_buckets: bool,
}

impl Buckets {
    /// The bucket's name is empty for a whole type.
    pub fn resolve(&self) -> anyhow::Result<Bucket> {
        if self.all_buckets {
            return Ok(Bucket { bucket_type: self.name.clone(), name: String::new() });
        }
        self.name.parse().map_err(crate::exit::bad_input)
    }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.name.as_str() {
            "" => write!(f, "all buckets of type {}", self.bucket_type),
            name => write!(f, "{}/{name}", self.bucket_type),
        }
    }
}

pub fn span(text: &str) -> Parsed<prost_types::Duration> {
    let advice = |error| format!("{error}; write a duration such as 90s, 15m, 12h or 30d");
    let parts = text.as_bytes().chunk_by(|a, b| a.is_ascii_alphabetic() == b.is_ascii_alphabetic());
    let parts =
        Vec::from_iter(parts.map(|it| if matches!(it, b"mo" | b"mos") { b"months" } else { it }));
    let mut span =
        humantime::parse_duration(&String::from_utf8_lossy(&parts.concat())).map_err(advice)?;
    // A year is taken as 365.25 days, which falls short of the years that have more leap days.
    if parts.iter().any(|unit| unit.starts_with(b"y") || unit.starts_with(b"mo") || unit == b"M") {
        let days = span.as_secs().div_ceil(DAY.as_secs());
        span = Duration::from_secs(days.saturating_mul(DAY.as_secs()));
    }
    Ok(from_duration(span))
}

pub fn span_or_off(text: &str) -> Parsed<prost_types::Duration> {
    if text.eq_ignore_ascii_case("off") { Ok(prost_types::Duration::default()) } else { span(text) }
}

fn ttl(text: &str, unit: Duration) -> Parsed<prost_types::Duration> {
    match text.parse::<u32>() {
        Ok(count) => Ok(from_duration(unit * count)),
        Err(_) => span_or_off(text),
    }
}

pub fn ttl_in_days(text: &str) -> Parsed<prost_types::Duration> {
    ttl(text, DAY)
}

pub fn ttl_in_seconds(text: &str) -> Parsed<prost_types::Duration> {
    ttl(text, Duration::from_secs(1))
}

pub fn time(text: &str) -> Parsed<prost_types::Timestamp> {
    Dates::default().parse(text)
}

pub fn context(text: &str) -> Parsed<Bytes> {
    let decoded = base64::engine::general_purpose::STANDARD.decode(text);
    decoded
        .map(Bytes::from)
        .map_err(|_| "a context is base64, as `ebb get --head` prints it".to_owned())
}

pub fn pair(text: &str) -> Parsed<(String, String)> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// An index's name, and whether its terms are numbers: `NAME` or `NAME:number`.
#[derive(Clone, Debug)]
pub struct Index {
    pub name: String,
    pub numeric: bool,
}

impl From<&str> for Index {
    fn from(text: &str) -> Self {
        let name = text.strip_suffix(":number");
        Self { name: name.unwrap_or(text).to_owned(), numeric: name.is_some() }
    }
}

/// From twelve digits on, a spreadsheet saves only the first few, as in 1.23457E+11.
pub fn check_not_rounded(text: &str) -> Result<(), &'static str> {
    let is_rounded = text.trim().split_once(['e', 'E']).is_some_and(|(mantissa, exponent)| {
        let decimals = mantissa.split_once('.').map_or("", |(_, decimals)| decimals);
        mantissa.parse::<f64>().is_ok()
            && decimals.trim_end_matches('0').len() > 1
            && exponent.parse::<usize>().is_ok_and(|exponent| exponent > decimals.len().max(10))
    });
    match is_rounded {
        true => Err("has been rounded by a spreadsheet; save the column with all of its digits"),
        false => Ok(()),
    }
}

/// Reads a whole number as spreadsheets save it: 7, 7.00 or 1.2E+03.
pub fn whole_number(text: &str) -> Result<i64, &'static str> {
    const NOT_WHOLE: &str = "is not a whole number of 64 bits";
    let Some((mantissa, exponent)) = text.trim().split_once(['e', 'E']) else {
        // 7.000 may be seven thousand.
        let digits = [".0", ".00"].iter().find_map(|zeros| text.trim().strip_suffix(zeros));
        return digits.unwrap_or(text.trim()).parse().map_err(|_| NOT_WHOLE);
    };
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits: i128 = format!("{whole}{fraction}").parse().map_err(|_| NOT_WHOLE)?;
    let shift = i64::from(exponent.parse::<i16>().map_err(|_| NOT_WHOLE)?) - fraction.len() as i64;
    let scale = u32::try_from(shift.abs()).ok().and_then(|power| 10i128.checked_pow(power));
    let number = scale.and_then(|scale| match shift {
        0.. => digits.checked_mul(scale),
        _ => (digits % scale == 0).then(|| digits / scale),
    });
    number
        .filter(|_| !whole.is_empty())
        .and_then(|number| i64::try_from(number).ok())
        .ok_or(NOT_WHOLE)
}

impl Index {
    pub fn term(&self, text: &str) -> Parsed<v1::Term> {
        let not_whole = |problem| format!("{} is {text:?}, which {problem}", self.name);
        let kind = match self.numeric {
            true => v1::term::Kind::Number(
                check_not_rounded(text).and(whole_number(text)).map_err(not_whole)?,
            ),
            false => v1::term::Kind::Text(text.to_owned()),
        };
        Ok(v1::Term { kind: Some(kind) })
    }

    pub fn entry(&self, text: &str) -> Parsed<v1::IndexEntry> {
        Ok(v1::IndexEntry { name: self.name.clone(), term: Some(self.term(text)?) })
    }
}

/// `NAME=TEXT` or `NAME:number=NUMBER`.
pub fn index_entry(text: &str) -> Parsed<v1::IndexEntry> {
    let (name, term) = pair(text)?;
    Index::from(name.as_str()).entry(&term)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn years_are_never_shorter_than_on_the_calendar() {
        for (text, same) in [
            ("7y", "2557d"),
            ("1 year", "366d"),
            ("4y", "1461d"),
            ("1day 1h", "25h"),
            ("7mo", "214d"),
            ("7M", "214d"),
            ("1y 6 mo", "548d"),
            ("7m", "420s"),
        ] {
            assert_eq!(span(text).unwrap(), span(same).unwrap(), "{text}");
        }
    }

    #[test]
    fn a_whole_number_may_have_a_point_unless_that_is_ambiguous() {
        let term = |text| Index::from("n:number").term(text).ok().and_then(|term| term.kind);
        for text in ["31", " 31 ", "31.0", "31.00", "3.1E+01", "3.10e1", "310E-1"] {
            assert_eq!(term(text), Some(v1::term::Kind::Number(31)), "{text}");
        }
        for text in
            ["31.000", "31,000", "31.5", "3.15E+1", "1.23457E+11", "1E+19", "1e999", ".-1e2", ".0"]
        {
            assert_eq!(term(text), None, "{text}");
        }
        assert_eq!(["-1.2E+03", "3.1E+11"].map(whole_number), [Ok(-1200), Ok(310_000_000_000)]);
    }
}
