//! Who may keep work waiting in the driver.
//!
//! A driver has a few work queues for all streams. A stream with a command that waits behind a running one blocks one,
//! and once all are blocked every stream waits, whatever its priority. So under fair scheduling a stream needs a *turn*
//! for that. A stream without one still runs, a command or a graph at a time, so no work ever waits for another stream's
//! turn to end.
//!
//! One free queue is not enough. On an H200, a launch lands in a blocked queue whenever every free one has just taken
//! another launch. So there are turns for only half of the queues, and held work is sent by one thread at a time.
//!
//! Nobody gives a turn back. It passes on when the work that it has admitted is found to have ended.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Tenant;
use super::sending::SendingGate;
use super::timeline::Timeline;
use crate::base::lock::Mutex;
use crate::hal::Priority;

/// How long a stream keeps its turn while an equal asks for one, and how long it then leaves turns to others.
pub const TURN_LENGTH: Duration = Duration::from_millis(10);

/// One device's turns.
#[derive(Default)]
pub struct Fairness {
    is_on: AtomicBool,
    has_been_on: AtomicBool,
    refusals: AtomicU64,
    /// Oldest first, but for those that were moved back after a look.
    turns: Mutex<Vec<Arc<Turn>>>,
    pub sending: SendingGate,
}

pub struct Turn {
    native_id: u64,
    tenant_id: u64,
    rank: u8,
    since: Instant,
    timeline: Weak<Timeline>,
    /// The last number that it may have admitted.
    used_until: AtomicU64,
    /// It admits no more.
    is_revoked: AtomicBool,
    has_passed_on: AtomicBool,
}

impl Turn {
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Relaxed)
    }

    pub fn has_passed_on(&self) -> bool {
        self.has_passed_on.load(Ordering::Relaxed)
    }

    pub fn use_until(&self, number: u64) {
        self.used_until.store(number, Ordering::Relaxed);
    }

    fn is_spent(&self) -> bool {
        let number = self.used_until.load(Ordering::Relaxed);
        // Work that is still held needs no work queue, so an idle stream's turn is spent too.
        let has_ended =
            |timeline: &Timeline| timeline.has_ended(number) || (timeline.is_holding() && timeline.is_idle());
        self.timeline.upgrade().is_none_or(|timeline| has_ended(&timeline) || timeline.has_faulted())
    }
}

impl Fairness {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    /// Work that was held stays so after the setting has gone off.
    #[inline]
    pub fn has_been_on(&self) -> bool {
        self.has_been_on.load(Ordering::Relaxed)
    }

    pub fn set(&self, is_on: bool) {
        self.has_been_on.fetch_or(is_on, Ordering::Relaxed);
        self.is_on.store(is_on, Ordering::Relaxed);
    }

    /// How often a stream has found no turn free.
    pub fn refusals(&self) -> u64 {
        self.refusals.load(Ordering::Relaxed)
    }

    /// A turn, if one is free. Otherwise revokes one that is owed to the asker, who finds it free later.
    pub fn ask(&self, tenant: &Tenant, priority: Priority, timeline: &Arc<Timeline>) -> Option<Arc<Turn>> {
        let wanted = Arc::new(Turn {
            native_id: tenant.native_id,
            tenant_id: tenant.id,
            rank: match priority {
                Priority::Low => 0,
                Priority::High => 2,
                _ => 1,
            },
            since: Instant::now(),
            timeline: Arc::downgrade(timeline),
            used_until: timeline.issued().into(),
            is_revoked: false.into(),
            has_passed_on: false.into(),
        });
        let most = tenant.capabilities.work_queues as usize / 2;
        if self.grant(&wanted, most) {
            return Some(wanted);
        }
        // A stream that nobody waits for is not known to be idle. One is asked each time, with no lock held.
        let _ = self.next_to_poll(tenant.native_id)?.poll();
        if self.grant(&wanted, most) {
            return Some(wanted);
        }
        self.refusals.fetch_add(1, Ordering::Relaxed);
        self.revoke_one_for(&wanted);
        None
    }

    fn grant(&self, wanted: &Arc<Turn>, most: usize) -> bool {
        let is_rival = |turn: &&Arc<Turn>| turn.native_id == wanted.native_id;
        let mut turns = self.turns.lock();
        let is_full = turns.iter().filter(is_rival).count() >= most;
        // A stream that keeps its turn need not ask again, so one goes only if it must.
        let can_go = |turn: &Arc<Turn>| {
            if is_rival(&turn) { is_full && turn.is_spent() } else { turn.timeline.strong_count() == 0 }
        };
        if let Some(index) = turns.iter().position(can_go) {
            turns.remove(index).has_passed_on.store(true, Ordering::Relaxed);
        }
        let is_free = turns.iter().filter(is_rival).count() < most;
        turns.extend(is_free.then(|| wanted.clone()));
        is_free
    }

    fn revoke_one_for(&self, wanted: &Turn) {
        let turns = self.turns.lock();
        let open = || turns.iter().filter(|turn| turn.native_id == wanted.native_id && !turn.is_revoked());
        let share_of = |turn: &Turn| open().filter(|other| other.tenant_id == turn.tenant_id).count();
        let is_owed = |turn: &&Arc<Turn>| {
            let is_overdue = share_of(turn) > share_of(wanted) + 1 || wanted.since - turn.since >= TURN_LENGTH;
            turn.rank < wanted.rank || (turn.rank == wanted.rank && is_overdue)
        };
        let weakest = open().min_by_key(|turn| (turn.rank, Reverse(share_of(turn)), turn.since));
        weakest.filter(is_owed).inspect(|turn| turn.is_revoked.store(true, Ordering::Relaxed));
    }

    fn next_to_poll(&self, native_id: u64) -> Option<Arc<Timeline>> {
        let mut turns = self.turns.lock();
        let first = turns.iter().position(|turn| turn.native_id == native_id)?;
        turns[first..].rotate_left(1);
        turns.last()?.timeline.upgrade()
    }
}
