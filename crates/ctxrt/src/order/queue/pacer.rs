//! A queue's side of [fair scheduling](crate::order::fairness): whether a command may go to the back end now.

use std::sync::Arc;
use std::time::Instant;

use crate::hal::{Command, Priority};
use crate::order::Tenant;
use crate::order::fairness::{TURN_LENGTH, Turn};
use crate::order::timeline::Timeline;

/// One copy of up to this size can follow a running command, and block no work queue.
const SMALL_COPY: usize = 64 << 10;
/// From this many launches on, one graph gains more than holding them costs.
const LONG_RUN: usize = 16;

pub struct Pacer {
    priority: Priority,
    turn: Option<Arc<Turn>>,
    /// After losing a turn it would otherwise be the first to find that turn free.
    rests_until: Option<Instant>,
    has_copy_waiting: bool,
    /// Whether its last launches were a long run, and were held or took a turn that was scarce.
    prefers_graphs: bool,
    /// Whether its last command found it idle, and was not held.
    has_begun_burst: bool,
    /// The launches that have gone one by one since it was last idle.
    plain_launches: usize,
    /// The device's refusals, as of its last long run of those.
    refusals_seen: u64,
}

/// A function in a worker is exempt, since what it will queue is unknown.
pub fn needs_pacing(command: &Command<'_>) -> bool {
    !matches!(command, Command::Nothing | Command::Protect { .. } | Command::Timestamp(_) | Command::Call(_))
}

impl Pacer {
    pub fn new(priority: Priority) -> Self {
        Self {
            priority,
            turn: None,
            rests_until: None,
            has_copy_waiting: false,
            prefers_graphs: false,
            has_begun_burst: false,
            plain_launches: 0,
            refusals_seen: 0,
        }
    }

    /// Whether the stream has a turn, or gets one now.
    pub fn has_turn(&mut self, tenant: &Tenant, timeline: &Arc<Timeline>) -> bool {
        match &self.turn {
            Some(turn) if turn.is_revoked() => self.rests_until = Some(Instant::now() + TURN_LENGTH),
            Some(turn) if !turn.has_passed_on() => {
                turn.use_until(timeline.issued());
                return true;
            }
            _ => {}
        }
        let may_ask = self.rests_until.is_none_or(|end| end <= Instant::now());
        self.turn = may_ask.then(|| tenant.device.fairness.ask(tenant, self.priority, timeline)).flatten();
        self.turn.is_some()
    }

    /// Whether `command` may follow what the stream has been given. If so, the caller releases it.
    pub fn admits(&mut self, tenant: &Tenant, timeline: &Arc<Timeline>, command: &Command<'_>) -> bool {
        if timeline.is_idle() {
            self.end_burst(tenant);
        }
        let is_small_copy = matches!(command, Command::Write { .. } | Command::Copy { bytes: ..=SMALL_COPY, .. });
        // A turn or a poll would cut each burst at another place, and each new shape costs a graph.
        let holds_burst = self.prefers_graphs && self.has_begun_burst && !timeline.has_faulted();
        let is_admitted = timeline.is_idle()
            || (is_small_copy && !self.has_copy_waiting)
            // After a failure the command reports it.
            || (!holds_burst && (self.has_turn(tenant, timeline) || timeline.poll().is_err() || timeline.is_idle()));
        if is_admitted {
            self.plain_launches += usize::from(matches!(command, Command::Launch(_)));
            self.has_begun_burst = timeline.is_idle();
            self.has_copy_waiting = is_small_copy && !self.has_begun_burst;
        }
        is_admitted
    }

    /// Where turns are scarce, a long run does better as a graph, and so leaves its turn to others.
    fn end_burst(&mut self, tenant: &Tenant) {
        let (launches, refusals) = (std::mem::take(&mut self.plain_launches), tenant.device.fairness.refusals());
        if launches >= LONG_RUN && std::mem::replace(&mut self.refusals_seen, refusals) != refusals {
            self.note_run(launches);
        }
    }

    /// Call it when held launches go to the back end together.
    pub fn note_run(&mut self, launches: usize) {
        self.prefers_graphs = launches >= LONG_RUN && self.priority != Priority::High;
        self.has_begun_burst = false;
    }
}
