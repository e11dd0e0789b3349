//! What is around every page.

use maud::{DOCTYPE, Markup, html};

use super::page::Page;
use super::text::{address, name, time};

const PAGES: [(&str, &str); 10] = [
    ("", "Overview"),
    ("buckets", "Buckets"),
    ("jobs", "Jobs"),
    ("members", "Members"),
    ("peers", "Peers"),
    ("holds", "Holds"),
    ("undo", "Undo"),
    ("feeds", "Feeds"),
    ("backups", "Backups"),
    ("audit", "Audit"),
];

pub struct Content {
    title: String,
    /// It is not refreshed, so that what is being typed stays.
    form: Markup,
    body: Markup,
}

impl Content {
    pub fn new(title: impl Into<String>, body: Markup) -> Self {
        Self { title: title.into(), form: html! {}, body }
    }

    pub fn with_form(self, fields: Markup) -> Self {
        Self { form: html! { form { (fields) button { "Show" } } }, ..self }
    }
}

impl Page<'_> {
    pub fn field(&self, parameter: &str, label: &str) -> Markup {
        html! { label { (label) input type="search" name=(parameter) value=(self.parameter(parameter)); } }
    }

    pub fn choice(
        &self,
        parameter: &str,
        label: &str,
        words: impl IntoIterator<Item = String>,
    ) -> Markup {
        html! { label { (label) select name=(parameter) {
            option value="" { "any" }
            @for word in words { option selected[word == self.parameter(parameter)] { (word) } }
        } } }
    }

    pub fn frame(&self, path: &str, Content { title, form, body }: Content) -> Markup {
        let (gateway, is_here) = (&*self.gateway.node.name, |page: &str| {
            page == path || page.strip_suffix('s') == Some(path)
        });
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (title) " · Ebb" }
                    link rel="icon" href="data:,";
                    link rel="stylesheet" href="./console.css";
                    script type="module" src="./console.js" {}
                }
                body {
                    header {
                        strong { "Ebb" }
                        nav { @for (page, title) in PAGES {
                            a href=(address(page, &[])) aria-current=[is_here(page).then_some("page")] { (title) }
                        } }
                    }
                    p #contact .note.alarm role="alert" hidden {}
                    main {
                        h1 #title data-live { (name(&title)) }
                        (form)
                        #content data-live { (self.age_of_facts()) (body) }
                    }
                    footer #footer .quiet data-live {
                        "Cluster " (self.status.cluster_id) ", as " (name(gateway)) " saw it at "
                        (time(proto::time::timestamp(self.now))) "."
                    }
                }
            }
        }
    }

    fn age_of_facts(&self) -> Markup {
        html! {
            @if !self.is_current() {
                p #old .note.alarm {
                    strong { "These facts may be old. " }
                    (name(&self.gateway.node.name)) " hears from no control quorum"
                    @if !self.gateway.node.report().joined { ", or has left the cluster, which it joins again if it is restarted" }
                    ". "
                    @if self.view.times.agreed.known().is_some() {
                        "The ring, the members, the properties and the jobs are as they were "
                        (self.when(self.status.agreed_time)) ", and may have changed since."
                    } @else { "It knows nothing of the cluster yet." }
                }
            }
        }
    }
}
