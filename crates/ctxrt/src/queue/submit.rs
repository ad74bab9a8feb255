//! Issuing work: the one path that every launch, copy and fill takes.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::held::Held;
use super::{Point, Points, Queue, STRIDE, State, in_callback};
use crate::hal::{self, Command};
use crate::memory::{Admission, Mode, Region, Use};
use crate::{deadline_in, error, rarely};

/// Uses that fit on the stack: a launch's 32 buffers and its module.
const INLINE_USES: usize = 36;

/// The modules that a queue remembers keeping. Launches from more than this in turn take the general path.
const KEPT_MODULES: usize = 32;

/// Commands that run back to back, and what they need.
pub struct Work<'a> {
    pub commands: &'a [Command<'a>],
    pub uses: &'a [Use<'a>],
    /// For a launch: its module's lifetime token, the serial of the loaded instance, and the kernel's name.
    pub code: Option<(&'a Arc<Region>, u64, &'a str)>,
    /// Other queues' work to wait for, beyond what the uses imply.
    pub after: Option<&'a Point>,
    /// Whether somebody will wait for exactly this work.
    pub mark: bool,
    /// Whether this is a piece of the transfer that has claimed its buffer.
    pub claimed: bool,
    /// How long to wait for another transfer's claim.
    pub timeout: Option<Duration>,
}

impl<'a> Work<'a> {
    #[inline]
    pub fn new(commands: &'a [Command<'a>], uses: &'a [Use<'a>]) -> Self {
        Self { commands, uses, code: None, after: None, mark: false, claimed: false, timeout: None }
    }

    pub fn nothing(uses: &'a [Use<'a>]) -> Self {
        Self::new(&[Command::Nothing], uses)
    }

    pub fn marked(self) -> Self {
        Self { mark: true, ..self }
    }

    /// Each region once, with its strongest use, in locking order.
    #[inline]
    pub(super) fn regions(&self, regions: &mut SmallVec<[(&'a Arc<Region>, Mode); INLINE_USES]>) {
        regions.extend(self.uses.iter().map(|used| (used.region, used.mode)));
        regions.extend(self.code.map(|(token, ..)| (token, Mode::Unordered)));
        regions.sort_unstable_by_key(|(region, mode)| (Arc::as_ptr(region), std::cmp::Reverse(*mode)));
        regions.dedup_by_key(|(region, _)| Arc::as_ptr(region));
    }
}

/// What entering work into its buffers' trackers found.
#[derive(Default)]
struct Registered {
    conflicts: Points,
    shared_regions: SmallVec<[usize; 4]>,
}

impl Queue {
    /// Orders `work` behind whatever conflicts with it and queues it. Returns its last number.
    #[inline(always)]
    pub fn submit(self: &Arc<Self>, work: Work<'_>) -> hal::Result<u64> {
        if let ([command], None, false) = (work.commands, work.after, work.mark) {
            let mut state = self.state.lock();
            let number = self.issued.load(Ordering::Relaxed) + STRIDE;
            if state.raw.is_some()
                && state.recording.is_none()
                && state.held.is_empty()
                && work.code.is_none_or(|(token, ..)| self.keeps_module(&mut state, token))
                && self.register_repeat(work.uses, number, &state.shared_regions)
            {
                let kernel = work.code.map(|(_, serial, name)| (serial, name));
                return self.enqueue(&mut state, number, command, kernel).map(|()| number);
            }
        }
        rarely();
        self.submit_in_general(&work)
    }

    /// Whether the module outlives whatever this queue issues, so that a launch need not touch its tracker, which all
    /// its users share. Not so if its context could close during the launch.
    #[inline(always)]
    fn keeps_module(self: &Arc<Self>, state: &mut State, token: &Arc<Region>) -> bool {
        state.kept_modules.iter().any(|kept| kept.as_ptr() == Arc::as_ptr(token)) || self.keep_module(state, token)
    }

    #[cold]
    fn keep_module(self: &Arc<Self>, state: &mut State, token: &Arc<Region>) -> bool {
        if token.tenant_id != self.tenant.id && !token.context.inner().is_default {
            return false;
        }
        token.tracker.lock().keep_for_all_work_of(self);
        state.kept_modules.truncate(KEPT_MODULES - 1);
        state.kept_modules.insert(0, Arc::downgrade(token));
        true
    }

    /// Does what `register` does for work that repeats this queue's uses and needs no mark, or does nothing and returns
    /// false. `shared` are the last command's shared regions.
    ///
    /// It needs no locking order, because it gives up at a lock that is taken: by another thread, or by this one for a
    /// buffer that is passed twice.
    #[inline(always)]
    fn register_repeat(self: &Arc<Self>, uses: &[Use<'_>], number: u64, shared: &[usize]) -> bool {
        let mut entries = [const { MaybeUninit::<*mut u64>::uninit() }; INLINE_USES];
        let (mut locked, mut shared_again) = (0, 0);
        for (&Use { region, mode, .. }, entry) in uses.iter().zip(&mut entries) {
            let Some(mut tracker) = region.tracker.try_lock() else { break };
            if tracker.shared {
                if !shared.contains(&Arc::as_ptr(region).addr()) {
                    break;
                }
                shared_again += 1;
            }
            let Some(noted) = tracker.repeated_use(self, mode) else { break };
            entry.write(noted);
            std::mem::forget(tracker);
            locked += 1;
        }
        let (uses, repeats) = (&uses[..locked], locked == uses.len() && shared_again == shared.len());
        if !repeats {
            rarely();
            // SAFETY: the loop above forgot these trackers' guards.
            uses.iter().for_each(|used| unsafe { used.region.tracker.force_unlock() });
            return false;
        }
        self.issued.store(number, Ordering::Release);
        for (used, entry) in uses.iter().zip(&entries) {
            // SAFETY: the loop above wrote this entry, which points into the tracker whose guard it forgot.
            unsafe {
                *entry.assume_init() = number;
                used.region.tracker.force_unlock();
            }
        }
        true
    }

    #[inline(never)]
    fn submit_in_general(self: &Arc<Self>, work: &Work<'_>) -> hal::Result<u64> {
        let mut regions = SmallVec::new();
        work.regions(&mut regions);
        let (mut found, deadline) = (Registered::default(), work.timeout.and_then(deadline_in));
        loop {
            let mut state = self.state.lock();
            if state.raw.is_none() {
                return self.tenant.check().and(error::invalid("the stream's recording has ended"));
            }
            if state.recording.is_some() {
                return self.record(&mut state, work, &regions).map(|()| 0);
            }
            self.check_room(&state, work.commands.len())?;
            let previous = self.issued.load(Ordering::Relaxed);
            let last = previous + STRIDE * work.commands.len() as u64;
            if self.register(&regions, last, work.claimed, &mut found)? {
                found.conflicts.extend(work.after.filter(|point| point.queue.id != self.id).cloned());
                return self.issue(&mut state, work, previous, &mut found).map(|()| last);
            }
            // A copy in several pieces has one of the buffers, and must not be cut in two.
            drop(state);
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return error::timed_out();
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    pub fn submit_point(self: &Arc<Self>, work: Work<'_>) -> hal::Result<Point> {
        self.submit(work).map(|number| Point { queue: self.clone(), number })
    }

    /// Takes the number `last` and notes it in every tracker, or does nothing and returns false.
    ///
    /// All trackers are locked at once. That puts the operations on any set of buffers in one order, so their waits
    /// can form no cycle.
    #[inline]
    fn register(
        self: &Arc<Self>,
        regions: &[(&Arc<Region>, Mode)],
        last: u64,
        claimed: bool,
        found: &mut Registered,
    ) -> hal::Result<bool> {
        let mut trackers = SmallVec::<[_; INLINE_USES]>::new();
        for (region, mode) in regions {
            let tracker = region.tracker.lock();
            // A callback may be what the claiming copy waits for.
            if tracker.admit(*mode)? == Admission::AfterTransfer && !claimed && !in_callback() {
                return Ok(false);
            }
            trackers.push(tracker);
        }
        self.issued.store(last, Ordering::Release);
        for (tracker, (region, mode)) in trackers.iter_mut().zip(regions) {
            tracker.note(self, last, *mode, &mut found.conflicts);
            if *mode != Mode::Unordered {
                tracker.shared |= region.tenant_id != self.tenant.id;
                if tracker.shared {
                    found.shared_regions.push(Arc::as_ptr(region).addr());
                }
            }
        }
        Ok(true)
    }

    /// Queues registered work. Its numbers are used up whatever fails, since other queues may wait for them already.
    #[inline]
    fn issue(
        self: &Arc<Self>,
        state: &mut State,
        work: &Work<'_>,
        previous: u64,
        found: &mut Registered,
    ) -> hal::Result<()> {
        let mut outcome = Ok(());
        // An event recorded late would also cover this work, and tie the other users of a shared buffer to it.
        if state.shared_regions.iter().any(|region| !found.shared_regions.contains(region)) {
            if state.batch.is_empty() {
                outcome = self.mark_tail(state);
            } else {
                // A mark now would cut the batch at every launch that reads other weights, so it follows the batch.
                self.wanted.fetch_max(previous, Ordering::Relaxed);
            }
        }
        std::mem::swap(&mut state.shared_regions, &mut found.shared_regions);
        for conflict in found.conflicts.drain(..) {
            outcome = outcome.and(self.wait_for(state, conflict));
        }
        let mut number = previous;
        for command in work.commands {
            number += STRIDE;
            let command = if outcome.is_ok() { command } else { &Command::Nothing };
            outcome =
                outcome.and(self.enqueue(state, number, command, work.code.map(|(_, serial, name)| (serial, name))));
        }
        if work.mark { outcome.and_then(|()| self.mark_tail(state)) } else { outcome }
    }

    #[inline(always)]
    fn enqueue(
        self: &Arc<Self>,
        state: &mut State,
        number: u64,
        command: &Command<'_>,
        kernel: Option<(u64, &str)>,
    ) -> hal::Result<()> {
        let name = kernel.map(|(_, name)| name);
        if !state.held.is_empty() {
            rarely();
            state.held.push_back(Held::command(number, command, name));
            return Ok(());
        }
        if let (Command::Launch(launch), Some((serial, _))) = (command, kernel)
            && self.batches(state, launch)
        {
            rarely();
            return self.collect(state, number, serial, launch);
        }
        let flushed = self.flush_batch(state);
        let outcome = self.hand_over(state, number, command, name);
        self.released.store(number, Ordering::Release);
        outcome.and(flushed)
    }

    /// Releases a command whose call has already returned `Ok`. Its failure is kept before it counts as released.
    pub(super) fn release_late(
        self: &Arc<Self>,
        state: &mut State,
        number: u64,
        command: &Command<'_>,
        kernel: Option<&str>,
    ) -> hal::Result<()> {
        let outcome =
            self.hand_over(state, number, command, kernel).map_err(|error| self.tenant.lost_work.latch(error));
        self.released.store(number, Ordering::Release);
        outcome
    }

    /// Hands one command to the back end.
    #[inline(always)]
    fn hand_over(
        self: &Arc<Self>,
        state: &mut State,
        number: u64,
        command: &Command<'_>,
        kernel: Option<&str>,
    ) -> hal::Result<()> {
        if self.wanted.load(Ordering::Relaxed) > state.marked {
            rarely();
            // Only a help to watchers, and the next command tries again.
            let _ = self.mark_released(state);
        }
        let raw = state.raw.as_ref().ok_or_else(error::closed)?;
        // SAFETY: the state lock excludes other submissions, and the trackers keep what the command names alive.
        let submit = |number, command: &Command<'_>| unsafe { raw.native.hal.submit(raw.id, number, command) };
        match &mut state.track {
            None => submit(number, command),
            Some(track) => {
                rarely();
                track.time(self, raw, number, (command, kernel), submit)
            }
        }
    }
}
