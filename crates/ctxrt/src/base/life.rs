//! The two ends of the process's life: `fork` and `exit`.
//!
//! A forked child has the parent's locks but not its threads, and the driver refuses it. So every call fails there,
//! and every `Drop` returns before it takes a lock. At exit the driver tears itself down, so the runtime's threads
//! must have left it by then.

use std::any::TypeId;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use super::deadline::{deadline_in, wait_until};
use super::error::fail;
use super::protocol::{Gate, Pass};
use crate::hal::{self, ErrorKind};

/// How long `exit` waits for a runtime thread that is inside the driver.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

static FORKED: AtomicBool = AtomicBool::new(false);
static EXIT_HOOK: OnceLock<fn()> = OnceLock::new();
static RUNNING: LazyLock<Gate> = LazyLock::new(Gate::default);
static DROPPING_VALUES: LazyLock<Gate> = LazyLock::new(Gate::default);

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

#[inline]
pub fn forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

#[inline]
pub fn check() -> hal::Result<()> {
    if forked() { fail(ErrorKind::Forked, "the process forked after it first used ctxrt") } else { Ok(()) }
}

/// Lets a runtime thread call the driver, unless the process is exiting.
pub fn background_pass() -> Option<Pass<'static>> {
    RUNNING.enter()
}

pub fn exiting() -> bool {
    RUNNING.is_closed()
}

/// Never drops `value`, but keeps it reachable, so that a program's leak checker does not report it at exit.
pub fn abandon<T>(value: T) {
    // A list with no lock, which a forked child could find taken.
    static NEWEST: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
    let (_, older) = &*Box::leak(Box::new((value, AtomicPtr::<()>::default())));
    older.store(NEWEST.swap(older.as_ptr().cast(), Ordering::Relaxed), Ordering::Relaxed);
    // Nothing reads the list, so the compiler could leave it out.
    std::hint::black_box(&NEWEST);
}

/// Call before the first use of a driver.
pub fn watch_for_fork() {
    #[cfg(unix)]
    {
        static ONCE: std::sync::Once = std::sync::Once::new();
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
        ONCE.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
    }
}

/// Runs `hook` at exit, while the runtime's threads still work. Only the first hook is kept.
pub fn before_exit(hook: fn()) {
    let _ = EXIT_HOOK.set(hook);
    watch_for_exit_after(None);
}

/// Call after a driver has started: exit handlers run last to first, and ours must run before the driver's.
pub fn watch_for_exit_after(driver: Option<&'static str>) {
    static SEEN: parking_lot::Mutex<Vec<Option<&str>>> = parking_lot::Mutex::new(Vec::new());
    let mut seen = SEEN.lock();
    if seen.contains(&driver) {
        return;
    }
    seen.push(driver);
    extern "C" fn at_exit() {
        if !forked() && !exiting() {
            EXIT_HOOK.get().inspect(|hook| hook());
            drain(&RUNNING);
        }
    }
    atexit(at_exit);
}

/// Call before leaving users' values of these types to a runtime thread to drop.
///
/// Their destructors call libraries such as cuBLAS. Those start later than the driver, and so tear themselves down before
/// the handler above runs. Each new type therefore gets a handler that is later still.
pub fn watch_for_exit_after_values(types: impl IntoIterator<Item = TypeId>) {
    static SEEN: parking_lot::Mutex<BTreeSet<TypeId>> = parking_lot::Mutex::new(BTreeSet::new());
    extern "C" fn at_exit() {
        if !forked() && !DROPPING_VALUES.is_closed() {
            drain(&DROPPING_VALUES);
        }
    }
    if types.into_iter().filter(|&id| SEEN.lock().insert(id)).count() > 0 {
        atexit(at_exit);
    }
}

/// Lets a runtime thread drop such values, unless the process is exiting.
pub fn pass_to_drop_values() -> Option<Pass<'static>> {
    DROPPING_VALUES.enter()
}

fn drain(gate: &Gate) {
    gate.close();
    let _ = wait_until(&gate.drained, deadline_in(EXIT_PATIENCE), || Ok(gate.is_drained()));
}
