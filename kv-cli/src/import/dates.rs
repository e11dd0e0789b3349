//! The usual spellings of times. A misread date can expire a record, so nothing is guessed.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::TimeZone;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DateOrder {
    /// Day first
    Dmy,
    /// Month first
    Mdy,
}

pub struct Dates {
    pub order: Option<DateOrder>,
    /// For times that name no zone.
    pub zone: TimeZone,
}

impl Default for Dates {
    fn default() -> Self {
        Self { order: None, zone: TimeZone::UTC }
    }
}

/// Ends the message about a date that can only be read the other way round.
pub const CONTRADICTS_ORDER: &str = "contradicts --date-order";

const PLAIN: &[&str] = &[
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %B %Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%B %d, %Y",
    "%b %d, %Y",
    "%B %d %Y",
    "%b %d %Y",
    "%A, %B %d, %Y",
    "%A, %d %B %Y",
    "%A %d %B %Y",
];
const DAY_FIRST: &[&str] = &["%d/%m/%Y", "%d-%m-%Y"];
const MONTH_FIRST: &[&str] = &["%m/%d/%Y", "%m-%d-%Y"];
/// Dotted dates are day first wherever they are written.
const DOTTED: &[&str] = &["%d.%m.%Y"];
const TIMES: &[&str] = &["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];

impl Dates {
    pub fn parse(&self, text: &str) -> Result<prost_types::Timestamp, String> {
        let text = text.trim();
        let is_number =
            text.bytes().all(|c| c.is_ascii_digit() || c == b'.') && text.parse::<f64>().is_ok();
        let time = if is_number { self.number(text) } else { self.spelled(text) };
        let micros = time.map_err(|problem| format!("{text:.60} {problem}"))?.as_microsecond();
        proto::time::timestamp(kv_core::Stamp(micros))
            .ok_or_else(|| format!("{text:.60} is out of range"))
    }

    fn number(&self, text: &str) -> Result<Timestamp, &'static str> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let as_date = |format| {
            let looks_like_date = whole.starts_with("19") || whole.starts_with("20");
            DateTime::strptime(format, whole)
                .ok()
                .filter(|_| looks_like_date && fraction.is_empty())
        };
        let epoch = |nanos_each: i128| {
            let part = format!("0.{fraction}0").parse::<f64>().ok()? * nanos_each as f64;
            Timestamp::from_nanosecond(
                whole.parse::<i128>().ok()? * nanos_each + part.round() as i128,
            )
            .ok()
        };
        // Each unit is taken only where it gives a year from 1973 to 2286.
        let time = match whole.len() {
            8 => as_date("%Y%m%d").and_then(|date| self.zone.to_timestamp(date).ok()),
            14 => as_date("%Y%m%d%H%M%S").and_then(|time| self.zone.to_timestamp(time).ok()),
            12 if as_date("%Y%m%d%H%M").is_some() => None,
            9 | 10 => epoch(1_000_000_000),
            12 | 13 => epoch(1_000_000),
            15 | 16 => epoch(1000),
            18 | 19 => epoch(1),
            _ => None,
        };
        time.ok_or("is not clearly a date or an epoch time; write it like 2024-01-31T09:00:00Z")
    }

    fn spelled(&self, text: &str) -> Result<Timestamp, &'static str> {
        if let Ok(time) = text
            .parse()
            .or_else(|_| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text))
        {
            return Ok(time);
        }
        let local = ["UTC", "GMT", "Z"].iter().find_map(|zone| text.strip_suffix(zone));
        let utc = TimeZone::UTC;
        let (text, zone) = local.map_or((text, &self.zone), |local| (local.trim_end(), &utc));
        let under = |formats: &[&str]| formats.iter().find_map(|format| civil(format, text, zone));
        if let Some(time) = under(PLAIN).or_else(|| under(DOTTED)) {
            return Ok(time);
        }
        match (self.order, under(DAY_FIRST), under(MONTH_FIRST)) {
            (None, Some(one), Some(other)) if one != other => {
                Err("is ambiguous; give --date-order dmy or mdy")
            }
            (Some(DateOrder::Dmy) | None, Some(time), _)
            | (Some(DateOrder::Mdy) | None, _, Some(time)) => Ok(time),
            (Some(_), Some(_), _) | (Some(_), _, Some(_)) => Err(CONTRADICTS_ORDER),
            (_, None, None) => Err(
                "is no known form of a date with a four-digit year; write it like 2024-01-31T09:00:00Z",
            ),
        }
    }
}

/// A date in this format, then perhaps a time of day, then perhaps an offset.
fn civil(format: &str, text: &str, zone: &TimeZone) -> Option<Timestamp> {
    let (date, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
    let date: Date = date.to_date().ok().filter(|date| date.year() >= 1000)?;
    let rest = text.get(length..)?.trim_start_matches([' ', 'T', ',']);
    if rest.is_empty() {
        return zone.to_timestamp(date.to_datetime(Time::midnight())).ok();
    }
    TIMES.iter().find_map(|format| {
        let (time, length) = BrokenDownTime::parse_prefix(format, rest).ok()?;
        let local = date.to_datetime(time.to_time().ok()?);
        match rest.get(length..)?.trim() {
            "" => zone.to_timestamp(local).ok(),
            offset => {
                format!("{local}{offset}").parse().ok().filter(|_| offset.starts_with(['+', '-']))
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const JANUARY_31_AT_NINE: i64 = 1_706_691_600;

    fn seconds(dates: &Dates, text: &str) -> Result<i64, String> {
        dates.parse(text).map(|time| time.seconds)
    }

    #[test]
    fn the_usual_spellings_agree() {
        for text in [
            "2024-01-31T09:00:00Z",
            "2024-01-31T10:00:00+01:00",
            "2024-01-31 10:00:00 +0100",
            "2024-01-31 09:00:00 UTC",
            "2024-01-31 09:00",
            "2024/01/31 09:00:00.000",
            "31.01.2024 09:00",
            "31/01/2024 09:00",
            "1/31/2024 9:00 AM",
            "Jan 31, 2024 9:00:00 AM",
            "31 January 2024 09:00",
            "Wednesday, January 31, 2024 9:00 AM",
            "Wednesday, 31 January 2024 09:00",
            "Wed, 31 Jan 2024 09:00:00 GMT",
            "20240131090000",
            "1706691600",
            "1706691600.25",
            "1706691600000",
            "1706691600000000",
            "1706691600000000000",
        ] {
            assert_eq!(seconds(&Dates::default(), text), Ok(JANUARY_31_AT_NINE), "{text}");
        }
        for text in ["2024-01-31", "20240131", "31-Jan-2024"] {
            assert_eq!(
                seconds(&Dates::default(), text),
                Ok(JANUARY_31_AT_NINE - 9 * 3600),
                "{text}"
            );
        }
        assert_eq!(seconds(&Dates::default(), "1969-12-31T23:59:59Z"), Ok(-1));
    }

    #[test]
    fn nothing_is_guessed() {
        for text in [
            "01/02/2024",
            "31/01/24",
            "45322",
            "2024",
            "202401310900",
            "2024-02-30",
            "2024-01-31 09:00 EST",
            "soon",
            "1e10",
            "1706691600.5e1",
            "1706691600.5e3",
        ] {
            assert!(seconds(&Dates::default(), text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_options_settle_order_and_zone() {
        let ordered = |order| Dates { order: Some(order), ..Dates::default() };
        assert_eq!(
            seconds(&ordered(DateOrder::Dmy), "01/02/2024"),
            seconds(&Dates::default(), "2024-02-01")
        );
        assert_eq!(
            seconds(&ordered(DateOrder::Mdy), "01/02/2024"),
            seconds(&Dates::default(), "2024-01-02")
        );
        assert!(
            seconds(&ordered(DateOrder::Mdy), "31/01/2024").unwrap_err().contains("contradicts")
        );
        let east = Dates { zone: TimeZone::fixed(jiff::tz::offset(1)), order: None };
        assert_eq!(seconds(&east, "2024-01-31 10:00"), Ok(JANUARY_31_AT_NINE));
        assert_eq!(seconds(&east, "2024-01-31 09:00 UTC"), Ok(JANUARY_31_AT_NINE));
    }
}
