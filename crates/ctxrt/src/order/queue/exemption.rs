//! Taking work out of [fair scheduling](crate::order::fairness), because something that ctxrt cannot hold follows it.
//!
//! That is foreign work, which would overtake it, or a function in a worker, which must not wait for the device. All that
//! the work depends on is exempt with it, on whichever queue.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Queue, Step};
use crate::base::deadline::Deadline;
use crate::hal;
use crate::order::Point;

#[derive(Default)]
pub struct Exemption {
    /// Fair scheduling holds nothing of the queue up to this number.
    own: AtomicU64,
    /// Nor anything that this number depends on, so a search can start behind it.
    complete: AtomicU64,
}

impl Exemption {
    #[inline(always)]
    pub fn last_number(&self) -> u64 {
        self.own.load(Ordering::Relaxed)
    }

    pub fn extend_to(&self, number: u64) {
        self.own.fetch_max(number, Ordering::Relaxed);
    }
}

impl Point {
    /// Hands the back end all that it would have of this work by now without fair scheduling. Does not wait for the device.
    #[inline]
    pub fn exempt(&self, deadline: Deadline) -> hal::Result<()> {
        if self.queue.tenant.device.fairness.has_been_on() && !self.is_released() {
            exempt_with_needs(self, deadline)
        } else {
            Ok(())
        }
    }

    /// Like [`await_release`](Self::await_release), and never waits for a turn.
    #[inline]
    pub fn await_exempt_release(&self, deadline: Deadline) -> hal::Result<()> {
        self.exempt(deadline).and_then(|()| self.await_release(deadline))
    }
}

impl Queue {
    /// For work that has just been issued, and that foreign work may follow at any time.
    #[inline]
    pub(super) fn exempt_if_exposed(self: &Arc<Self>, deadline: Deadline) {
        if self.exposed.load(Ordering::Relaxed) && self.timeline.is_holding() {
            // The work is queued whatever happens here, and only a stalled driver uses up the time.
            let _ = self.last().exempt(deadline);
        }
    }
}

#[cold]
fn exempt_with_needs(point: &Point, deadline: Deadline) -> hal::Result<()> {
    // The last point needed on each queue, by its id.
    let (mut needed, mut open) = (HashMap::<u64, Point>::new(), vec![point.clone()]);
    while let Some(point) = open.pop() {
        let queue = &point.queue;
        let searched =
            needed.get(&queue.id).map_or_else(|| queue.exemption.complete.load(Ordering::Relaxed), |last| last.number);
        if point.is_released() || point.number <= searched {
            continue;
        }
        let submission = queue.lock_until(deadline)?;
        queue.exemption.extend_to(point.number);
        for entry in submission.held().steps_needed_for(searched, point.number) {
            match &entry.step {
                Step::Wait { point } => open.push(point.clone()),
                Step::Reserved(reserved) => open.extend(reserved.needs()),
                Step::HostTask | Step::Command { .. } | Step::Mark => {}
            }
        }
        drop(submission);
        needed.insert(queue.id, point);
    }

    // Queues can wait for each other in turn, so this goes round until none moves.
    let progress = || needed.values().map(|point| point.queue.timeline.released().min(point.number)).sum::<u64>();
    let mut before = None;
    while before.replace(progress()) != before {
        for point in needed.values().filter(|point| !point.is_released()) {
            point.queue.lock_until(deadline)?.release_ready();
        }
    }
    for point in needed.values() {
        point.queue.exemption.complete.fetch_max(point.number, Ordering::Relaxed);
    }
    Ok(())
}
