//! The progress bar, which a terminal gets once a run has lasted a second.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

const DELAY: Duration = Duration::from_secs(1);
const REDRAW: Duration = Duration::from_millis(100);

/// Runs `work`, which counts ended launches on the bar that it is given.
pub fn track<T>(launches: u64, work: impl FnOnce(&ProgressBar) -> T) -> T {
    let style = |template| ProgressStyle::with_template(template).expect("the template is valid");
    // An empty template draws nothing, and the bar hides itself where there is no terminal.
    let bar = &ProgressBar::new(launches).with_style(style(""));
    let (running, ended) = mpsc::channel::<()>();
    let result = thread::scope(|scope| {
        // Without this thread the run merely has no bar.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            let mut pause = DELAY;
            while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                bar.set_style(style("{spinner} {elapsed} {wide_bar} {human_pos}/{human_len} launches"));
                bar.tick();
                pause = REDRAW;
            }
        });
        let _running = running;
        work(bar)
    });
    bar.finish_and_clear();
    result
}
