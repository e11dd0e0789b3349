//! How the windows of a type or a bucket open, close and merge.
//!
//! 1. A drop or a shorter TTL opens a window, which holds its cut apart from those that are final.
//! 2. If the TTL is replaced meanwhile, what it killed of the earlier writes joins that cut.
//! 3. The cluster that made the change commits its end: the cut becomes final, or is forgotten.
//! 4. A peer closes the window when it adopts a type that has met the change and lacks it.
//!
//! Invariant: no cluster destroys what a window keeps before that commit, and no undo revives what
//! was gone in any view.

use std::time::Duration;

use crate::Stamp;
use crate::base::limits;
use crate::policy::bucket_type::Level;
use crate::policy::expiry::Cut;
use crate::policy::window::{Ticket, Window, WindowLog};

impl Level {
    pub fn window(&self, ticket: &Ticket) -> Option<&Window> {
        self.windows.iter().find(|window| window.ticket == *ticket)
    }

    fn take_window(&mut self, ticket: &Ticket) -> Option<Window> {
        self.windows.extract_if(.., |window| window.ticket == *ticket).next()
    }

    /// A drop that a final one includes has nothing left to bring back.
    pub(crate) fn add_final(&mut self, cut: Cut) {
        self.cuts.add(cut);
        self.windows.retain(|open| open.shortening.is_some() || !self.cuts.includes(open.cut));
    }

    /// Step 1. It outlasts the earlier windows, whose data its end would take. Past the limit, the
    /// cluster's oldest change makes room.
    pub(crate) fn open(&mut self, mut window: Window, ttl: Option<Duration>, log: &mut WindowLog) {
        window.until = self.windows.iter().map(|open| open.until).fold(window.until, Stamp::max);
        let (origin, at) = (&window.ticket.origin, window.opened_at());
        let oldest = self.windows.iter().find(|open| open.ticket.origin == *origin);
        if let Some(oldest) = oldest.filter(|_| self.windows.len() >= limits::WINDOWS) {
            self.finalize(&oldest.ticket.clone(), ttl, at, log);
        }
        log.note_opened(origin, window.ticket.job);
        self.insert(window);
    }

    fn insert(&mut self, window: Window) {
        self.windows.push(window);
        self.windows.sort_by(|a, b| (a.opened_at(), &a.ticket).cmp(&(b.opened_at(), &b.ticket)));
    }

    /// Step 2, or all of the cut if no shortening can be undone.
    pub(crate) fn keep_dead(&mut self, mut cut: Cut) {
        let is_under_it = |open: &&mut Window| {
            open.shortening.is_some() && open.opened_at() <= cut.written_before
        };
        if let Some(latest) = self.windows.iter_mut().rfind(is_under_it) {
            latest.hide_until(cut.modified_before);
            cut.written_from = latest.opened_at();
        }
        self.cuts.add(cut);
    }

    /// What the TTL in force has hidden by `at` becomes final too, unless a later window answers for it.
    pub(crate) fn finalize(
        &mut self,
        ticket: &Ticket,
        ttl: Option<Duration>,
        at: Stamp,
        log: &mut WindowLog,
    ) {
        let latest = self.windows.iter().rfind(|open| open.shortening.is_some());
        let ttl = ttl.filter(|_| latest.is_some_and(|latest| latest.ticket == *ticket));
        if let Some(mut window) = self.take_window(ticket) {
            window.hide_until(ttl.map_or(Stamp::MIN, |ttl| at.minus(ttl)));
            log.note_final(&window);
            self.add_final(window.cut);
        }
    }

    /// `ttl` is the one that is in force.
    pub(crate) fn undo(&mut self, ticket: &Ticket, ttl: Option<Duration>, at: Stamp) {
        let Some(window) = self.take_window(ticket) else { return };
        let Some(shortening) = &window.shortening else { return };
        let mut dead_before = ttl.map_or(Stamp::MIN, |ttl| at.minus(ttl));
        // A later shortening took this one's TTL for the old one, and must now keep as much. What it
        // has let go meanwhile, of the writes between the two, stays dead.
        for later in self.windows.iter_mut().rev() {
            let is_later = later.opened_at() > window.opened_at();
            let Some(its) = later.shortening.as_ref().filter(|_| is_later) else { continue };
            dead_before = dead_before.max(later.cut.modified_before);
            if let Some(ttl) = its.old_ttl {
                let (written_from, modified_before) =
                    (window.opened_at(), dead_before.min(at.minus(ttl)));
                self.cuts.add(Cut { written_from, modified_before, ..later.cut });
            }
            later.lengthen(shortening.old_ttl);
        }
        if let Some(ttl) = shortening.old_ttl {
            let modified_before = window.cut.modified_before.min(at.minus(ttl));
            self.keep_dead(Cut { modified_before, ..window.cut });
        }
    }

    /// Step 4, and the windows that are new here. The logs are as they were before.
    pub(crate) fn merge_windows(
        &mut self,
        other: &Self,
        (ours, theirs): (&WindowLog, &WindowLog),
        ttl: Option<Duration>,
        at: Stamp,
    ) {
        for window in self.windows.clone().iter().rev() {
            match other.window(&window.ticket) {
                None if theirs.is_final(window) => {
                    self.finalize(&window.ticket, None, at, &mut WindowLog::default());
                }
                None if theirs.has_met(window) => self.undo(&window.ticket, ttl, at),
                _ => {}
            }
        }
        for window in &other.windows {
            match self.windows.iter_mut().find(|open| open.ticket == window.ticket) {
                Some(open) => {
                    open.until = open.until.max(window.until);
                    open.hide_until(window.cut.modified_before);
                    open.lengthen(window.shortening.as_ref().and_then(|its| its.old_ttl));
                }
                None if ours.has_met(window) => {}
                None => self.insert(window.clone()),
            }
        }
        other.cuts.iter().chain(self.cuts.clone().iter()).for_each(|cut| self.add_final(cut));
    }
}
