//! The end of a context: `close`, or the drop of its last handle.

use std::cell::RefCell;
use std::sync::Weak;
use std::time::{Duration, Instant};

use super::{Context, Inner, Isolation};
use crate::error::{fail, invalid, timed_out};
use crate::protocol::Pass;
use crate::queue::{self, Point};
use crate::{ErrorKind, Result, background, deadline_in, hal, life};

thread_local! {
    /// The contexts whose calls are running user code on this thread.
    static INSIDE: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

/// A call in flight that runs user code, which must not wait for that very call by closing the context.
pub(crate) struct UserCodePass<'a>(#[allow(dead_code, reason = "held for its drop")] Pass<'a>);

impl Drop for UserCodePass<'_> {
    fn drop(&mut self) {
        let _ = INSIDE.try_with(|inside| inside.borrow_mut().pop());
    }
}

impl Context {
    pub(crate) fn pass_for_user_code(&self) -> hal::Result<UserCodePass<'_>> {
        let pass = self.tenant().pass()?;
        let _ = INSIDE.try_with(|inside| inside.borrow_mut().push(self.tenant().id));
        Ok(UserCodePass(pass))
    }

    /// Refuses new calls, waits for this context's calls, streams and callbacks, and frees what it owns.
    ///
    /// Its handles give `ContextClosed` from then on. Host guards that are alive stay valid, and a native context goes
    /// once no thread has it current. After a fault this frees what it can and returns the fault. Closing twice is
    /// fine; closing a default context, or a context from one of its own callbacks, is an error.
    pub fn close(&self) -> Result<()> {
        self.label("closing", self.close_until(None))
    }

    /// Like [`close`](Self::close), but gives `TimedOut` after `timeout`.
    ///
    /// The context then stays closed to new calls and keeps its memory, until a later `close` succeeds or its work has
    /// ended and its handles are dropped.
    pub fn close_timeout(&self, timeout: Duration) -> Result<()> {
        self.label("closing", self.close_until(deadline_in(timeout)))
    }

    fn close_until(&self, deadline: Option<Instant>) -> hal::Result<()> {
        let (inner, tenant) = (self.inner(), self.tenant());
        life::check()?;
        if inner.is_default {
            return invalid("a default context is shared with other code and cannot be closed");
        }
        if queue::in_callback_of(tenant.id)
            || INSIDE.try_with(|inside| inside.borrow().contains(&tenant.id)) == Ok(true)
        {
            return fail(
                ErrorKind::WouldDeadlock,
                "a context cannot be closed from its own callback, recording or foreign call",
            );
        }
        let wait =
            |done: &dyn Fn() -> bool| if hal::poll_until(deadline, || Ok(done()))? { Ok(()) } else { timed_out() };
        tenant.refuse_calls();
        wait(&|| tenant.calls_drained())?;
        let queues = tenant.queues();
        for queue in &queues {
            let ended = queue.tail().and_then(|tail: Point| tail.flush(deadline));
            // After a fault nothing runs any more, and nothing is reused.
            if tenant.fault.check().is_ok() && queue.raw().is_ok() {
                ended?;
            }
        }
        wait(&|| tenant.lanes.are_idle())?;

        // Destroying streams waits for nothing, and gives a partition's units back before this returns.
        let backing = inner.backing.lock().take();
        let native = background::cleaning_inline(|| {
            queues.iter().for_each(|queue| queue.retire_now());
            backing.map(|backing| backing.native)
        });
        let release = || {
            self.revoke_leases();
            inner.release_memory_and_resources();
            drop(native);
        };
        // In the primary context, freeing can wait for the neighbours' kernels.
        match inner.isolation {
            Isolation::Native | Isolation::Process if deadline.is_none() => background::cleaning_inline(release),
            _ => release(),
        }
        tenant.health()
    }
}

impl Inner {
    fn release_memory_and_resources(&self) {
        let visitors = self.visitors.lock().clone();
        let resources = std::mem::take(&mut *self.resources.lock());
        resources.values().filter_map(Weak::upgrade).for_each(|region| region.release_resource(visitors.clone()));
        self.arena.close(visitors);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if life::forked() {
            return;
        }
        self.device.remove_context(self.tenant.id);
        // Nobody is left to see a worker's results, and its kernel might never end.
        if let Some(native) = self.native().filter(|_| self.isolation == Isolation::Process)
            && self.tenant.queues().iter().any(|queue| !queue.last().has_ended())
        {
            native.clean_up(|hal| drop(hal.abort_at(Some(Instant::now()))));
        }
        self.default_queue.retire();
        self.release_memory_and_resources();
    }
}
