//! The members and the ring, and the page of each member.

use kv_core::Result;
use kv_core::base::shell::{last_argument, quoted};
use maud::{Markup, html};
use proto::v1;

use super::frame::Content;
use super::page::Page;
use super::text::{commands, facts, name, plain, section, state, table};

impl Page<'_> {
    pub fn member_table(&self) -> Markup {
        let row = |member: &v1::Member| {
            let zone = html! { @if !member.zone.is_empty() { (name(&member.zone)) } };
            [
                self.holder(&member.name),
                state(member.state()),
                name(&member.address),
                zone,
                plain(member.partitions),
                plain(&member.version),
            ]
        };
        let header = ["Member", "State", "Address", "Zone", "Partitions", "Version"];
        table(header, self.status.members.iter().map(row), "No member is known yet.")
    }

    /// Colour says only whether it is up.
    fn share_of_ring(&self, member: &v1::Member) -> Markup {
        let (ring, n_val) = (self.view.ring(), self.view.catalog.widest_n_val());
        html! {
            svg.ring.down[!member.up] viewBox={ "0 0 " (ring.size()) " 1" } preserveAspectRatio="none" role="img" aria-label="Its partitions" {
                @for partition in ring.owned_by(&member.name, n_val) {
                    rect.copy[!ring.is_primary(&member.name, partition, 1)] x=(partition) width="0.85" height="1" {}
                }
            }
        }
    }

    pub fn members(&self) -> Content {
        let storing = self.status.members.iter().filter(|it| self.view.ring().contains(&it.name));
        let ring = html! {
            p.quiet {
                "Each node's replicas of the " (self.view.ring().size()) " partitions, strongest where it is the first primary."
                @if !self.is_current() { " This is the last ring that this gateway knows of." }
                @if let Some(transfer) = &self.view.topology.transfer {
                    " Job " (super::text::job_link(&transfer.job.to_string())) " is moving partitions."
                }
            }
            @for member in storing { p { (self.holder(&member.name)) } (self.share_of_ring(member)) }
        };
        Content::new(
            "Members",
            html! { section #members { (self.member_table()) } (section("ring", "Ring", ring)) },
        )
    }

    pub fn member(&self) -> Result<Content> {
        let wanted = self.parameter("name");
        self.view.topology.member(wanted)?;
        let member =
            self.status.members.iter().find(|it| it.name == wanted).cloned().unwrap_or_default();
        let list = |names: &[String]| html! { @for it in names { (self.holder(it)) " " } };
        let about = facts([
            ("State", state(member.state())),
            ("Address", name(&member.address)),
            ("Zone", name(&member.zone)),
            ("Roles", plain(member.roles.join(", "))),
            ("Control voter", plain(if member.voter { "yes" } else { "no" })),
            ("Version", plain(&member.version)),
            ("Clock offset", plain(member.clock_offset_text())),
            ("Owes writes to", list(&member.owes)),
            ("Holds hints for", list(&member.hints_for)),
            (
                "Partitions",
                html! { @if self.view.ring().contains(wanted) { "first primary of " (member.partitions) (self.share_of_ring(&member)) } },
            ),
        ]);
        let blockers = Vec::from_iter(self.status.blockers.iter().filter(|it| it.holder == wanted));
        let (what, flag) =
            if member.up { ("Plan its leaving", "leave") } else { ("Plan its eviction", "evict") };
        let body = html! {
            @if !blockers.is_empty() { (section("blockers", "Blockers", self.blockers(blockers))) }
            section #member { (about) }
            (self.charts(Some(wanted)))
            (commands([
                ("Before a restart", format!("cluster safe-to-stop {}", last_argument(wanted))),
                (what, format!("cluster plan --{flag} {}", quoted(wanted))),
            ]))
        };
        Ok(Content::new(format!("Member {wanted}"), body))
    }
}
