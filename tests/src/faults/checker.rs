//! Judges a history against P1, P2, P3, P8 to P12, and P14. It knows nothing of how Ebb works.
//!
//! A value must be shown once its write is acknowledged, unless something may have removed it; and
//! must not be shown once something has removed it for certain. A call whose outcome is unknown
//! counts as possible for ever, and never as certain.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use kv_core::Stamp;

use super::gateway::CALL_LIMIT;
use super::history::{Cover, Event, Op, Outcome, Place, Quorum, Site, Value, time};
use super::kinds::{kind_of, own_ttl};

/// The default `max_clock_offset`.
const SLACK: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Violation {
    pub place: Place,
    pub what: String,
}

pub fn check(events: &[Event]) -> Result<(), Violation> {
    let (mut by_key, mut wider) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for event in events {
        check_alone(event).map_err(|what| Violation { place: event.place.clone(), what })?;
        // What is asked of the mirror excuses nothing.
        if event.site == Site::Mirror && !event.is_read() {
            continue;
        }
        match event.place.key.is_empty() {
            true => wider.push(event),
            false => by_key.entry(&event.place).or_default().push(event),
        }
    }
    for (place, mut events) in by_key {
        events.extend(wider.iter().filter(|event| event.bears_on(place)));
        events.retain(|event| event.outcome != Outcome::Refused);
        events.sort_by_key(|event| event.began);
        let key =
            Key { name: &place.key, events, has_siblings: kind_of(place.bucket_type).allow_mult };
        key.check().map_err(|what| Violation { place: place.clone(), what })?;
    }
    Ok(())
}

fn check_alone(event: &Event) -> Result<(), String> {
    let at = time(event.began);
    match &event.op {
        _ if event.site == Site::Mirror && !event.is_read() && event.outcome == Outcome::Done => {
            Err(format!("P8: the mirror took a change at {at}"))
        }
        Op::Race { acknowledged: winners @ 2.. } => {
            Err(format!("P10: {winners} racing conditional writes were acknowledged at {at}"))
        }
        Op::Get { shown }
            if BTreeSet::from_iter(shown.iter().map(|(value, _)| value)).len() < shown.len() =>
        {
            Err(format!("P10: a repeated Put shows twice in the read at {at}"))
        }
        _ => Ok(()),
    }
}

impl Event {
    fn is_read(&self) -> bool {
        matches!(self.op, Op::Get { .. } | Op::Listed { .. } | Op::Found { .. })
    }

    fn is_report(&self) -> bool {
        matches!(self.op, Op::Reported { .. })
    }

    /// The latest time at which it can have taken effect.
    fn over_by(&self) -> Stamp {
        if self.outcome == Outcome::Done { self.ended } else { Stamp::MAX }
    }

    fn is_seen_by(&self, read: &Event) -> bool {
        let quorums_meet = read.quorum == Quorum::Final
            || (self.quorum, read.quorum) == (Quorum::Strict, Quorum::Strict)
            || (read.quorum == Quorum::Fold && self.site == read.site)
            || matches!(self.op, Op::Clear { .. });
        quorums_meet && self.over_by() < read.began
    }

    fn written(&self) -> Option<Value> {
        if let Op::Put { value, .. } = self.op { Some(value) } else { None }
    }
}

struct Key<'a> {
    name: &'a str,
    events: Vec<&'a Event>,
    has_siblings: bool,
}

impl Key<'_> {
    fn check(&self) -> Result<(), String> {
        for read in self.events.iter().filter(|event| event.outcome == Outcome::Done) {
            let at = |what| {
                format!("{what}, in the read at {} through {}", time(read.began), read.gateway)
            };
            match &read.op {
                Op::Get { shown } => {
                    for &(value, modified) in shown {
                        self.check_shown(value, Some(modified), read).map_err(at)?;
                    }
                    self.check_none_missing(shown, read).map_err(at)?;
                }
                Op::Listed { value } => self.check_shown(*value, None, read).map_err(at)?,
                Op::Reported { value, id, cause } => self
                    .check_reported(*value, id, read)
                    .map_err(|what| at(format!("P14: an event ({cause:?}) is false ({what})")))?,
                Op::Found { keys } => self
                    .check_found(keys.iter().any(|key| key == self.name), read)
                    .map_err(|what| at(format!("P9: a fold is wrong ({what})")))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn touches(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().copied().filter(|event| matches!(event.op, Op::Touch { .. }))
    }

    /// Each hold that covers a value, with the time of its release.
    fn holds_on(&self, value: Value) -> impl Iterator<Item = (&Event, &RangeInclusive<Stamp>)> {
        self.events.iter().filter_map(move |&event| {
            let Op::Hold { cover, release } = &event.op else { return None };
            let covers = match cover {
                Cover::Keys(keys) => (&**keys.start()..=&**keys.end()).contains(&self.name),
                Cover::Values(values) => values.contains(&value),
            };
            covers.then_some((event, release))
        })
    }

    /// Whether a hold may have kept a value from a removal, for as long as until a read.
    fn may_have_spared(&self, value: Value, removal: &Event, read: &Event) -> bool {
        self.holds_on(value).any(|(hold, release)| {
            let until = release.end().plus(SLACK);
            let is_meanwhile = hold.began < removal.over_by().plus(SLACK) && removal.began < until;
            match removal.op {
                Op::Clear { is_erase, .. } => is_meanwhile && (is_erase || read.began < until),
                Op::Delete { over: None } => is_meanwhile && read.began < until,
                _ => false,
            }
        })
    }

    fn check_reported(&self, value: Value, id: &str, report: &Event) -> Result<(), String> {
        let put = self.events.iter().find(|event| event.written() == Some(value));
        let put =
            put.ok_or(format!("value {value} was never written, or its write was refused"))?;
        for later in self.events.iter().filter(|event| event.began > report.ended) {
            match &later.op {
                Op::Get { shown }
                    if later.quorum != Quorum::Sloppy && shown.iter().any(|it| it.0 == value) =>
                {
                    return Err(format!("value {value} is shown at {}", time(later.began)));
                }
                Op::Reported { value: same, id: other, .. } if *same == value && other != id => {
                    return Err(format!("value {value} has two ids"));
                }
                _ => {}
            }
        }
        if put.outcome == Outcome::Done { self.check_may_lack(put, &[], report) } else { Ok(()) }
    }

    fn check_found(&self, is_found: bool, fold: &Event) -> Result<(), String> {
        if !is_found {
            return self.check_none_missing(&[], fold);
        }
        let values =
            self.events.iter().filter(|put| put.began < fold.ended).filter_map(|put| put.written());
        let verdicts = values.map(|value| self.check_shown(value, None, fold));
        verdicts.reduce(Result::or).unwrap_or(Err("the key was never written".to_owned()))
    }

    fn check_shown(
        &self,
        value: Value,
        modified: Option<Stamp>,
        read: &Event,
    ) -> Result<(), String> {
        let put = self.events.iter().copied().find(|event| event.written() == Some(value));
        let put =
            put.ok_or(format!("value {value} was never written, or its write was refused"))?;
        let writes = || self.touches().filter(|touch| touch.began < read.ended).chain([put]);
        let made = |at: Stamp, write: &Event| {
            write.began.minus(SLACK) <= at && at <= write.over_by().plus(SLACK)
        };
        if modified.is_some_and(|at| !writes().any(|write| made(at, write))) {
            return Err(format!("P2: value {value} has a date that no write or touch gave it"));
        }
        let last_written = writes().map(Event::over_by).max().unwrap_or_default();
        let modified = modified.unwrap_or(last_written.plus(SLACK));
        // A hold stops the clock.
        let holds =
            self.holds_on(value).filter(|(_, release)| read.began < release.end().plus(SLACK));
        let stopped_at = holds.map(|(hold, _)| hold.began).fold(read.began, Stamp::min);
        let is_past = |ttl| modified.plus(ttl + SLACK) < stopped_at;
        if own_ttl(self.name, value).is_some_and(is_past)
            || self.must_have_expired(modified, stopped_at)
        {
            return Err(format!("P2: value {value} was shown past its TTL"));
        }
        let removes = |event: &Event| match &event.op {
            Op::Put { over: Some(basis), .. } | Op::Delete { over: Some(basis) } => {
                basis.values.contains(&value)
            }
            Op::Delete { over: None } | Op::Clear { .. } => {
                put.over_by().plus(2 * SLACK) < event.began
            }
            _ => false,
        };
        let is_final = |event: &&&Event| {
            event.is_seen_by(read) && removes(event) && !self.may_have_spared(value, event, read)
        };
        match self.events.iter().find(is_final) {
            Some(removal) => Err(format!(
                "P3: value {value} is back after its removal at {}",
                time(removal.began)
            )),
            None => Ok(()),
        }
    }

    fn check_none_missing(&self, shown: &[(Value, Stamp)], read: &Event) -> Result<(), String> {
        self.events.iter().try_for_each(|put| self.check_may_lack(put, shown, read))
    }

    fn check_may_lack(
        &self,
        put: &Event,
        shown: &[(Value, Stamp)],
        read: &Event,
    ) -> Result<(), String> {
        let Some(value) =
            put.written().filter(|value| shown.iter().all(|(shown, _)| shown != value))
        else {
            return Ok(());
        };
        let in_force = self
            .holds_on(value)
            .find(|(hold, release)| hold.over_by() < read.began && read.ended < *release.start());
        // The peers have one node each, and all earlier writes once a hold is in force.
        let is_at_a_peer = |(hold, _): (&Event, _)| {
            read.site != Site::Main && put.over_by().plus(2 * SLACK) < hold.began
        };
        if !put.is_seen_by(read) && !read.is_report() && !in_force.is_some_and(is_at_a_peer) {
            return Ok(());
        }
        // From then on, nothing may take it.
        let until = in_force.map_or(read.ended, |(hold, _)| hold.ended);
        let may_be_held = |(shown, _): &(Value, Stamp)| {
            self.holds_on(*shown).any(|(hold, release)| {
                hold.began < read.ended && read.began < release.end().plus(SLACK)
            })
        };
        let may_remove = |event: &Event| match &event.op {
            Op::Put { over: Some(basis), .. } | Op::Delete { over: Some(basis) }
                if basis.values.contains(&value) =>
            {
                true
            }
            Op::Delete { over: None } => put.began < event.over_by(),
            Op::Clear { up_to, .. } => put.began < up_to.plus(SLACK),
            Op::Undone { ttl } => self.may_be_hidden(put, event, *ttl, read),
            Op::Put { value: other, .. } if *other == value => false,
            Op::Put { .. } => !self.has_siblings && put.began < event.over_by().plus(SLACK),
            _ => false,
        };
        let renews = |touch: &&Event| {
            matches!(&touch.op, Op::Touch { values } if values.contains(&value))
                && touch.is_seen_by(read)
        };
        let renewed =
            self.touches().filter(renews).map(|touch| touch.began).fold(put.began, Stamp::max);
        let may_be_past = |ttl| renewed.plus(ttl) < until.plus(2 * SLACK);
        let is_excused = own_ttl(self.name, value).is_some_and(may_be_past)
            || self.may_have_expired(renewed, until)
            || (!self.has_siblings && shown.iter().any(may_be_held))
            || self.events.iter().any(|event| event.began < until && may_remove(event));
        if !is_excused {
            let promise = if in_force.is_some() { "P12" } else { "P1" };
            return Err(format!(
                "{promise}: the acknowledged value {value} is lost, or was hidden early"
            ));
        }
        Ok(())
    }

    /// Whether a change that was undone can explain a read that lacks a value.
    fn may_be_hidden(&self, put: &Event, undone: &Event, ttl: Option<u64>, read: &Event) -> bool {
        let over_by = undone.over_by().plus(2 * SLACK);
        // A context from meanwhile covers hidden values, and is used within two more calls.
        let wins = |write: &&Event| {
            let until = match write.op {
                Op::Put { over: None, .. } => over_by,
                Op::Put { .. } | Op::Delete { .. } => over_by.plus(2 * CALL_LIMIT),
                _ => Stamp::MIN,
            };
            !std::ptr::eq(*write, put) && undone.began < write.over_by() && write.began < until
        };
        let was_not_kept = |ttl| {
            undone.began < put.over_by() && put.began.plus(Duration::from_secs(ttl)) < over_by
        };
        put.began < over_by
            && ((read.began < undone.over_by() && !read.is_report())
                || ttl.is_some_and(was_not_kept)
                || self.events.iter().any(wins))
    }

    /// Each TTL with the change that set it and the one that replaced it.
    fn ttls(&self) -> Vec<(Duration, &Event, Option<&Event>)> {
        let ttl = |event: &Event| {
            if let Op::SetTtl { seconds } = event.op {
                Some(Duration::from_secs(seconds))
            } else {
                None
            }
        };
        let changes: Vec<_> =
            self.events.iter().filter_map(|&event| Some((ttl(event)?, event))).collect();
        let next = |at: usize| changes.get(at + 1).map(|(_, change)| *change);
        changes.iter().enumerate().map(|(at, &(ttl, change))| (ttl, change, next(at))).collect()
    }

    fn must_have_expired(&self, modified: Stamp, now: Stamp) -> bool {
        let ttls = self.ttls();
        let has_outlived = |ttl: Duration, time: Stamp| modified.plus(ttl + SLACK) < time;
        ttls.iter().map(|(ttl, ..)| *ttl).max().is_some_and(|longest| has_outlived(longest, now))
            || ttls.iter().any(|&(ttl, set, replaced)| {
                set.over_by() < now
                    && has_outlived(ttl, replaced.map_or(now, |next| next.began.min(now)))
            })
    }

    fn may_have_expired(&self, written: Stamp, now: Stamp) -> bool {
        self.ttls().into_iter().any(|(ttl, set, replaced)| {
            let until = replaced.map_or(now, |next| next.over_by().min(now));
            set.began < now && written.plus(ttl) < until.plus(2 * SLACK)
        })
    }
}
