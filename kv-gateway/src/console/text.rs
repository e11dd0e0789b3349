//! Names, numbers, links and tables, as all pages show them.

use std::time::Duration;

use kv_core::Stamp;
use kv_core::base::shell::split_at_commands;
use kv_core::base::stamp::{span_text, time_text};
use maud::{Markup, html};
use prost_types::Timestamp;

pub fn stamp(time: Option<Timestamp>) -> Option<Stamp> {
    proto::time::stamp("a time", time).ok().flatten().and_then(Stamp::known)
}

pub fn time(time: Option<Timestamp>) -> String {
    stamp(time.map(|time| Timestamp { nanos: 0, ..time })).map(time_text).unwrap_or_default()
}

/// In its two largest units.
pub fn brief(span: Duration) -> String {
    let text = span_text(Duration::from_secs(span.as_secs()));
    Vec::from_iter(text.split(' ').take(2)).join(" ")
}

pub fn number(count: u64) -> String {
    let digits = count.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

/// Three digits at most.
pub fn short(count: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, "")];
    let (size, unit) = units.into_iter().find(|(size, _)| count >= *size).unwrap_or((1.0, ""));
    let scaled = format!("{:.*}", usize::from(count / size < 10.0), count / size);
    format!("{}{unit}", scaled.trim_end_matches(".0"))
}

/// Users' text, with whatever would not be seen spelled out, so that no two names look alike.
pub fn name(text: &str) -> Markup {
    let characters = Vec::from_iter(text.chars());
    let is_in_a_word =
        |at: Option<usize>| at.and_then(|at| characters.get(at)).is_some_and(|c| *c != ' ');
    // After a letter, an accent counts as printable.
    let is_printable =
        |c: char| c.is_ascii_graphic() || format!("a{c}").escape_debug().count() == 2;
    html! {
        bdi {
            @for (at, &c) in characters.iter().enumerate() {
                @if c == ' ' && !(is_in_a_word(at.checked_sub(1)) && is_in_a_word(Some(at + 1))) {
                    mark title="A space" { "␣" }
                } @else if is_printable(c) { (c) } @else { mark { (format!("U+{:04X}", u32::from(c))) } }
            }
        }
    }
}

/// What stands between backquotes becomes a command to copy.
pub fn sentence(text: &str) -> Markup {
    // A command stands in for the call that a gateway names before it.
    fn without_call(text: &str) -> &str {
        let is_call = |word: &str| {
            word.starts_with(char::is_uppercase) && word.chars().all(char::is_alphabetic)
        };
        let call = text
            .strip_suffix(" or ")
            .and_then(|it| it.rsplit_once(' '))
            .filter(|(_, word)| is_call(word));
        call.map_or(text, |(before, _)| &text[..=before.len()])
    }
    html! {
        @for (at, part) in split_at_commands(text).into_iter().enumerate() {
            @if at % 2 == 1 { code { (part) } } @else { (without_call(part)) }
        }
        "."
    }
}

/// It is relative, so the console works under a proxy's prefix. Empty values are left out.
pub fn address(page: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    format!("./{page}{}{query}", if query.is_empty() { "" } else { "?" })
}

pub fn link(page: &str, parameters: &[(&str, &str)], text: impl maud::Render) -> Markup {
    html! { a href=(address(page, parameters)) { (text) } }
}

pub fn job_link(id: &str) -> Markup {
    html! { @if !id.is_empty() { (link("job", &[("id", id)], id)) } }
}

/// An empty bucket stands for the whole type.
pub fn bucket_link(bucket_type: &str, bucket: &str) -> Markup {
    let text = html! { (name(bucket_type)) "/" @if bucket.is_empty() { span.quiet { "(all buckets)" } } (name(bucket)) };
    link("bucket", &[("type", bucket_type), ("name", bucket)], text)
}

pub fn state(word: &str) -> Markup {
    let tone = match word {
        "ready" | "up" | "done" | "in force" | "started" | "whole" => "good",
        "down" | "unreachable" | "blocked" | "stalled" | "failed" | "denied" => "bad",
        "cancelled" | "accepted" => "quiet",
        _ => "busy",
    };
    html! { span.state.(tone) { (word) } }
}

/// On a narrow screen each row becomes a card, in which a cell has its column's name.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [Markup; N]>,
    if_empty: &str,
) -> Markup {
    let rows = Vec::from_iter(rows);
    html! {
        @if rows.is_empty() { p.quiet { (if_empty) } } @else {
            table {
                thead { tr { @for column in header { th { (column) } } } }
                tbody { @for row in rows { tr { @for (column, cell) in header.iter().zip(row) {
                    td data-column=(column) { @if !cell.0.is_empty() { div { (cell) } } }
                } } } }
            }
        }
    }
}

/// Leaves out those with no value.
pub fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, Markup)>) -> Markup {
    html! { dl { @for (label, value) in facts {
        @if !["", "<bdi></bdi>"].contains(&&*value.0) { dt { (label) } dd { (value) } }
    } } }
}

pub fn plain(text: impl std::fmt::Display) -> Markup {
    html! { (text.to_string()) }
}

pub fn section(id: &str, title: &str, body: Markup) -> Markup {
    html! { section id=(id) { h2 { (title) } (body) } }
}

/// Each with what it does.
pub fn commands<'a>(commands: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    let rows =
        commands.into_iter().map(|(what, command)| (what, html! { code { "ebb " (command) } }));
    section("commands", "Commands", facts(rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_look_different() {
        let seen = |text| name(text).0.replace("<mark title=\"A space\">", "<mark>");
        assert_eq!(seen("é b\"<"), "<bdi>é b&quot;&lt;</bdi>");
        assert_eq!(seen("a "), "<bdi>a<mark>␣</mark></bdi>");
        assert_eq!(seen("a\u{200f}\u{a0}"), "<bdi>a<mark>U+200F</mark><mark>U+00A0</mark></bdi>");
    }
}
