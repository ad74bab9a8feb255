//! The one thread that notices completion.
//!
//! It polls, because the driver's own callbacks are slower, share one thread and never come after a fault. It polls
//! only streams that somebody watches, and sleeps when there are none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::SPIN;
use crate::life;
use crate::queue::Queue;

const LONGEST_SLEEP: Duration = Duration::from_millis(5);

static ARRIVALS: Mutex<Vec<Arc<Queue>>> = Mutex::new(Vec::new());
static STIRRED: AtomicBool = AtomicBool::new(false);
static WAKE: Condvar = Condvar::new();
static STARTED: AtomicBool = AtomicBool::new(false);

/// Tells the poller of a new watcher, with its queue if the poller does not have that yet.
pub fn stir(queue: Option<Arc<Queue>>) {
    {
        let mut arrivals = ARRIVALS.lock();
        arrivals.extend(queue);
        STIRRED.store(true, Ordering::Relaxed);
    }
    WAKE.notify_one();
    if !STARTED.load(Ordering::Relaxed) && !STARTED.swap(true, Ordering::Relaxed) {
        let started = std::thread::Builder::new().name("ctxrt-poller".into()).spawn(run).is_ok();
        STARTED.store(started, Ordering::Relaxed);
    }
}

fn run() {
    let (mut queues, mut due) = (Vec::new(), Vec::new());
    let mut last_news = Instant::now();
    while let Some(pass) = life::background_pass() {
        if STIRRED.load(Ordering::Relaxed) {
            let mut arrivals = ARRIVALS.lock();
            STIRRED.store(false, Ordering::Relaxed);
            queues.append(&mut arrivals);
            last_news = Instant::now();
        }
        queues.retain(|queue: &Arc<Queue>| {
            let watched = queue.collect_due(&mut due);
            if !due.is_empty() {
                due.drain(..).for_each(|watcher| watcher());
                last_news = Instant::now();
            }
            watched
        });
        drop(pass);

        let quiet = last_news.elapsed();
        if quiet < SPIN {
            std::thread::yield_now();
            continue;
        }
        let mut arrivals = ARRIVALS.lock();
        if STIRRED.load(Ordering::Relaxed) {
            continue;
        }
        if queues.is_empty() {
            WAKE.wait(&mut arrivals);
        } else {
            // The delay that this adds stays a small share of the time that the work has taken.
            WAKE.wait_for(&mut arrivals, (quiet / 16).min(LONGEST_SLEEP));
        }
    }
    std::mem::forget(queues);
}
