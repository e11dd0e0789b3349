//! The usual spellings of times. A misread date can expire a record, so nothing is guessed.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::{AmbiguousOffset, TimeZone};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DateOrder {
    /// Day first
    Dmy,
    /// Month first
    Mdy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum EpochUnit {
    S,
    Ms,
    Us,
    Ns,
}

impl EpochUnit {
    fn nanos(self) -> i128 {
        1000i128.pow(3 - self as u32)
    }
}

pub struct Dates {
    /// What every number counts since 1970.
    pub unit: Option<EpochUnit>,
    pub order: Option<DateOrder>,
    /// For times that name no zone.
    pub zone: TimeZone,
}

impl Default for Dates {
    fn default() -> Self {
        Self { unit: None, order: None, zone: TimeZone::UTC }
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

/// The names that RFC 2822 defines. The library reads any other as UTC.
const MAIL_ZONES: &[&str] =
    &["UT", "UTC", "GMT", "Z", "EST", "EDT", "CST", "CDT", "MST", "MDT", "PST", "PDT"];

type Read = Result<Timestamp, &'static str>;

impl Dates {
    pub fn parse(&self, text: &str) -> Result<prost_types::Timestamp, String> {
        let text = text.trim();
        let is_number =
            text.trim_start_matches('-').bytes().all(|c| c.is_ascii_digit() || c == b'.')
                && text.parse::<f64>().is_ok();
        let time = if is_number { self.number(text) } else { self.spelled(text) };
        let micros = time.map_err(|problem| format!("{text:.60} {problem}"))?.as_microsecond();
        proto::time::timestamp(kv_core::Stamp(micros))
            .ok_or_else(|| format!("{text:.60} is out of range"))
    }

    fn number(&self, text: &str) -> Read {
        const UNCLEAR: &str = "is not clearly a date or an epoch time; write it like 2024-01-31T09:00:00Z, or import it with --epoch-unit";
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let epoch = |unit: EpochUnit| {
            let part =
                (format!("0.{fraction}0").parse::<f64>().ok()? * unit.nanos() as f64).round();
            let part = if whole.starts_with('-') { -part } else { part } as i128;
            let nanos = whole.parse::<i128>().ok()?.checked_mul(unit.nanos())?.checked_add(part)?;
            let range = Timestamp::MIN.as_nanosecond()..=Timestamp::MAX.as_nanosecond();
            Timestamp::from_nanosecond(Some(nanos).filter(|nanos| range.contains(nanos))?).ok()
        };
        if let Some(unit) = self.unit {
            return epoch(unit).ok_or("is out of range");
        }
        let packed = |digits: &str| {
            let is_plausible =
                fraction.is_empty() && ["19", "20"].iter().any(|c| digits.starts_with(c));
            DateTime::strptime("%Y%m%d%H%M%S", format!("{digits:0<14}"))
                .ok()
                .filter(|_| is_plausible)
        };
        // An epoch time is taken only from 2001 to 2065. Other lengths are those of .NET's ticks, of
        // Windows' and Apple's times, and of dates with a short year.
        let unit = match whole.len() {
            _ if !whole.starts_with(['1', '2']) => return Err(UNCLEAR),
            8 => return start_of_day(packed(whole).ok_or(UNCLEAR)?.date(), &self.zone),
            14 => return in_zone(packed(whole).ok_or(UNCLEAR)?, &self.zone),
            // From 2030 on, it could also be a date that ends with the hour or has a short year.
            10 if whole >= "19" && packed(whole).or(packed(&format!("20{whole}"))).is_some() => {
                return Err(UNCLEAR);
            }
            10 => EpochUnit::S,
            13 => EpochUnit::Ms,
            16 => EpochUnit::Us,
            19 => EpochUnit::Ns,
            _ => return Err(UNCLEAR),
        };
        epoch(unit).ok_or(UNCLEAR)
    }

    fn spelled(&self, text: &str) -> Read {
        if let Some(time) = text.parse().ok().map(Ok).or_else(|| mail_date(text)) {
            return time;
        }
        let local = ["UTC", "GMT", "Z"].iter().find_map(|zone| text.strip_suffix(zone));
        let utc = TimeZone::UTC;
        let (text, zone) = local.map_or((text, &self.zone), |local| (local.trim_end(), &utc));
        let under = |formats: &[&str]| formats.iter().find_map(|format| civil(format, text, zone));
        if let Some(time) = under(PLAIN).or_else(|| under(DOTTED)) {
            return time;
        }
        match (self.order, under(DAY_FIRST), under(MONTH_FIRST)) {
            (None, Some(one), Some(other)) if one != other => {
                Err("is ambiguous; give --date-order dmy or mdy")
            }
            (Some(DateOrder::Dmy) | None, Some(time), _)
            | (Some(DateOrder::Mdy) | None, _, Some(time)) => time,
            (Some(_), Some(_), _) | (Some(_), _, Some(_)) => Err(CONTRADICTS_ORDER),
            (_, None, None) => Err(
                "is no known form of a date, with a four-digit year and any zone as an offset; write it like 2024-01-31T09:00:00Z",
            ),
        }
    }
}

/// RFC 2822's form, as in mail and HTTP.
fn mail_date(text: &str) -> Option<Read> {
    let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
    let mut words = text.rsplit(',').next()?.split_whitespace().skip(2);
    let (year, zone) = (words.next()?, words.nth(1)?);
    Some(if year.len() != 4 {
        Err("has no four-digit year; write it like 2024-01-31T09:00:00Z")
    } else if zone.starts_with(['+', '-'])
        || MAIL_ZONES.iter().any(|known| known.eq_ignore_ascii_case(zone))
    {
        Ok(time)
    } else {
        Err("ends in no known zone; write an offset, such as +0900")
    })
}

fn in_zone(local: DateTime, zone: &TimeZone) -> Read {
    let time = zone.to_ambiguous_timestamp(local);
    match time.offset() {
        AmbiguousOffset::Unambiguous { .. } => time.unambiguous().map_err(|_| "is out of range"),
        AmbiguousOffset::Gap { .. } => {
            Err("was skipped when the clocks went forward; check --time-zone, or add its offset")
        }
        AmbiguousOffset::Fold { .. } => {
            Err("came twice when the clocks went back; add its offset, such as +01:00")
        }
    }
}

/// A day has one start, even where the clocks change at midnight.
fn start_of_day(date: Date, zone: &TimeZone) -> Read {
    zone.to_timestamp(date.to_datetime(Time::midnight())).map_err(|_| "is out of range")
}

/// A date in this format, then perhaps a time of day, then perhaps an offset.
fn civil(format: &str, text: &str, zone: &TimeZone) -> Option<Read> {
    let (date, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
    let date: Date = date.to_date().ok().filter(|date| date.year() >= 1000)?;
    let rest = text.get(length..)?.trim_start_matches([' ', 'T', ',']);
    if rest.is_empty() {
        return Some(start_of_day(date, zone));
    }
    TIMES.iter().find_map(|format| {
        let (time, length) = BrokenDownTime::parse_prefix(format, rest).ok()?;
        let local = date.to_datetime(time.to_time().ok()?);
        match rest.get(length..)?.trim() {
            "" => Some(in_zone(local, zone)),
            offset if offset.starts_with(['+', '-']) => {
                format!("{local}{offset}").parse().ok().map(Ok)
            }
            _ => None,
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
            "31 Jan 2024 04:00 EST",
            "Wed, 31 Jan 2024 18:00:00 +0900 (JST)",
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
            "Wed, 31 Jan 2024 09:00:00 CET",
            "Wed, 31 Jan 2024 09:00:00 soon",
            "Wed, 31 Jan 2024 09:00:00 A",
            "31 Jan 24 09:00 +0000",
            "31 Jan 124 09:00 +0000",
            "240131090000",
            "2401310900",
            "2024013109",
            "728384400",
            "3789536400",
            "13351165200000000",
            "133511652000000000",
            "638422884000000000",
            "-1706691600",
            "soon",
            "1e10",
            "1706691600.5e1",
            "1706691600.5e3",
        ] {
            assert!(seconds(&Dates::default(), text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_unit_makes_any_number_an_epoch_time() {
        let counting = |unit| Dates { unit: Some(unit), ..Dates::default() };
        assert_eq!(seconds(&counting(EpochUnit::S), "20240131"), Ok(20_240_131));
        assert_eq!(seconds(&counting(EpochUnit::Ms), "-1500.5"), Ok(-2));
        assert_eq!(seconds(&counting(EpochUnit::Ns), "638422884000000000"), Ok(638_422_884));
        assert!(seconds(&counting(EpochUnit::S), &"9".repeat(38)).is_err());
    }

    #[test]
    fn an_hour_that_daylight_saving_repeats_or_skips_is_refused() {
        let within = |rule| Dates { zone: TimeZone::posix(rule).unwrap(), ..Dates::default() };
        let (paris, havana) =
            (within("CET-1CEST,M3.5.0,M10.5.0/3"), within("CST5CDT,M3.2.0/0,M11.1.0/1"));
        for (text, cause) in [
            ("29.10.2023 02:15", "twice"),
            ("20231029021500", "twice"),
            ("2023-03-26 02:15", "skipped"),
        ] {
            assert!(seconds(&paris, text).unwrap_err().contains(cause), "{text}");
        }
        let utc = |text| seconds(&Dates::default(), text);
        assert_eq!(seconds(&paris, "2023-10-29 02:15 +01:00"), utc("2023-10-29 01:15"));
        assert_eq!(seconds(&paris, "2023-10-29 03:00"), utc("2023-10-29 02:00"));
        assert_eq!(seconds(&havana, "2023-03-12"), utc("2023-03-12 05:00"));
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
        let east = Dates { zone: TimeZone::fixed(jiff::tz::offset(1)), ..Dates::default() };
        assert_eq!(seconds(&east, "2024-01-31 10:00"), Ok(JANUARY_31_AT_NINE));
        assert_eq!(seconds(&east, "2024-01-31 09:00 UTC"), Ok(JANUARY_31_AT_NINE));
    }
}
