//! The edge of the library: reading the caller's values, reporting errors, and the end of the process.

use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Once};
use std::time::Duration;

use ctxrt::ErrorKind;

use crate::gpu;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const POLICY_VARIABLE: &str = "CTXRT_MLIR_ON_ERROR";

/// How long `exit` waits for queued work. That work may never end.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

static EXITING: AtomicBool = AtomicBool::new(false);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Whether to log launches and tensor maps.
pub static DEBUG: LazyLock<bool> = LazyLock::new(|| std::env::var_os("MLIR_CUDA_DEBUG").is_some());

/// Runs the body of the exported function `name`. If that fails and the program goes on, the result is null.
#[inline]
pub fn entry<T: Default>(name: &str, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => return value,
        Ok(Err(cause)) => fail(name, &cause),
        Err(_) => fail(name, &"the runtime panicked, which is a bug in it"),
    }
    T::default()
}

/// Like [`entry`], for a function that gives something back. Destructors call those after the driver has shut down.
#[inline]
pub fn release(name: &str, body: impl FnOnce() -> Result) {
    if !EXITING.load(Ordering::Relaxed) {
        entry(name, body);
    }
}

/// Writes one line to stderr in one piece, so that threads' lines do not mix.
#[cold]
pub fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("ctxrt-mlir: {message}\n").as_bytes());
}

/// Writes out what the program has printed through C's buffer.
pub fn flush_stdout() {
    unsafe extern "C" {
        #[cfg_attr(target_vendor = "apple", link_name = "__stdoutp")]
        static stdout: *mut libc::FILE;
    }
    // SAFETY: it is the C library's own stream.
    unsafe { libc::fflush(stdout) };
}

#[cold]
fn fail(name: &str, cause: &dyn Display) {
    // SAFETY: null means every C stream. The program's output so far belongs before the message.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    say(format_args!("{name}: {cause}"));
    HAS_FAILED.store(true, Ordering::Relaxed);
    match std::env::var_os(POLICY_VARIABLE) {
        Some(policy) if policy == "continue" => return,
        Some(policy) if !policy.is_empty() && policy != "stop" => {
            say(format_args!("{POLICY_VARIABLE} is {policy:?}, and must be `stop` or `continue`"));
        }
        _ => {}
    }
    if let Err(error) = ctxrt::flush_trace() {
        say(error);
    }
    // SAFETY: it only ends the process. `exit` would hang in a task of MLIR's async runtime, whose destructor joins it.
    unsafe { libc::_exit(1) }
}

/// Call once a device is open: exit handlers run last to first, and this one needs the driver.
pub fn watch_for_exit() {
    /// Work that nobody waited for still prints its output, and its fault still fails the program.
    extern "C" fn at_exit() {
        entry("at exit", || match gpu::synchronize_all(Some(EXIT_PATIENCE)) {
            _ if HAS_FAILED.load(Ordering::Relaxed) => Ok(()),
            Err(error) if !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Forked) => Err(error.into()),
            _ => Ok(()),
        });
        EXITING.store(true, Ordering::Relaxed);
    }
    static ONCE: Once = Once::new();
    // SAFETY: the library is never unloaded, so the handler stays mapped.
    ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

/// Converts a size of the caller's without cutting it short.
#[inline]
pub fn checked<T: TryFrom<V>, V: Copy + Display>(what: &str, value: V) -> Result<T> {
    T::try_from(value).map_err(|_| format!("the {what} is {value}, which is out of range").into())
}

#[inline]
pub fn non_null<T>(what: &str, pointer: *const T) -> Result<*const T> {
    if pointer.is_null() { Err(format!("the {what} is null").into()) } else { Ok(pointer) }
}

/// # Safety
/// `pointer` is null, or `len` values are there for `'a`.
#[inline]
pub unsafe fn array<'a, T>(what: &str, pointer: *const T, len: usize) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(non_null(what, pointer)?, len) } })
}

/// # Safety
/// `pointer` is null, or text with a NUL is there for `'a`.
#[inline]
pub unsafe fn text<'a>(what: &str, pointer: *const c_char) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(non_null(what, pointer)?) }.to_bytes())
}
