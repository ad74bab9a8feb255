//! The two ends of the process's life: `fork` and `exit`.
//!
//! A forked child has the parent's locks but not its threads, and the driver refuses it. So every call fails there,
//! and every `Drop` returns before it takes a lock. At exit the driver tears itself down, so the runtime's threads
//! must have left it by then.

use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use super::deadline::{deadline_in, wait_until};
use super::error::fail;
use super::protocol::{Gate, Pass};
use crate::hal::{self, ErrorKind};

/// How long `exit` waits for a runtime thread that is inside the driver.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);
/// Likewise for a user's destructor, which may wait for the whole device.
const DESTRUCTOR_PATIENCE: Duration = Duration::from_secs(5);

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
            drain(&RUNNING, EXIT_PATIENCE);
        }
    }
    atexit(at_exit);
}

/// Has `exit` on this thread wait for the destructors of users' values before it runs any handler.
///
/// Those destructors call libraries, which can add their handlers at any time, even during a destructor. But
/// `exit` first drops its thread's locals, and the main thread's are dropped at no other time.
pub fn watch_for_exit_of_main_thread() {
    struct Watch;
    impl Drop for Watch {
        fn drop(&mut self) {
            await_dropped_values();
        }
    }
    thread_local!(static WATCH: Watch = const { Watch });
    // SAFETY: both calls only give a number.
    #[cfg(target_os = "linux")]
    let is_main = unsafe { libc::gettid() == libc::getpid() };
    #[cfg(not(target_os = "linux"))]
    let is_main = false;
    if is_main {
        let _ = WATCH.try_with(|_| ());
    }
}

/// Call before leaving a user's value to a runtime thread. For any other `exit`, it precedes the handlers added so far.
pub fn watch_for_exit_while_dropping() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| _ = atexit(await_dropped_values));
}

extern "C" fn await_dropped_values() {
    if !forked() && !DROPPING_VALUES.is_closed() {
        drain(&DROPPING_VALUES, DESTRUCTOR_PATIENCE);
    }
}

/// Lets a runtime thread drop a user's value, unless the process is exiting.
pub fn pass_to_drop_values() -> Option<Pass<'static>> {
    DROPPING_VALUES.enter()
}

fn drain(gate: &Gate, patience: Duration) {
    gate.close();
    let _ = wait_until(&gate.drained, deadline_in(patience), || Ok(gate.is_drained()));
}
