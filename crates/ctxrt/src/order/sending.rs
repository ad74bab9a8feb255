//! Has held work go to the driver from one thread at a time.
//!
//! The kernels of many streams can end at once, and each stream gets a pool thread. Sending together, they would need more
//! free work queues than [fair scheduling](super::fairness) leaves. This is no lock: a sender can stall for ever, in the
//! driver or on a stopped worker, so its pass expires.

use std::time::{Duration, Instant};

use crate::base::deadline::deadline_in;
use crate::base::lock::Mutex;
use crate::hal;

/// Sending takes microseconds.
const PASS_LIFETIME: Duration = Duration::from_micros(500);
/// Passes are not given in order, so after this long a thread goes without.
const LONGEST_WAIT: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct SendingGate {
    /// When the pass that is out was given.
    given_at: Mutex<Option<Instant>>,
}

pub struct Pass<'a> {
    gate: &'a SendingGate,
    given_at: Instant,
}

impl SendingGate {
    /// Keep the result while sending.
    pub fn enter(&self) -> Option<Pass<'_>> {
        let mut pass = None;
        // Waking each waiter in turn would take longer than the sending.
        let _ = hal::poll_until(deadline_in(LONGEST_WAIT), || {
            pass = self.try_enter(Instant::now());
            Ok(pass.is_some())
        });
        pass
    }

    fn try_enter(&self, now: Instant) -> Option<Pass<'_>> {
        let mut given_at = self.given_at.lock();
        given_at.is_none_or(|earlier| now >= earlier + PASS_LIFETIME).then(|| {
            *given_at = Some(now);
            Pass { gate: self, given_at: now }
        })
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.gate.given_at.lock().take_if(|given_at| *given_at == self.given_at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_sender_holds_others_up_only_until_its_pass_expires() {
        let (gate, start) = (SendingGate::default(), Instant::now());
        let stalled = gate.try_enter(start).unwrap();
        assert!(gate.try_enter(start + PASS_LIFETIME / 2).is_none());

        let later = start + PASS_LIFETIME;
        (0..3).for_each(|_| assert!(gate.try_enter(later).is_some()));
        let _next = gate.try_enter(later).unwrap();
        drop(stalled);
        assert!(gate.try_enter(later).is_none(), "an expired pass has ended the next one");
    }
}
