//! Failures, exit statuses, and output that cannot panic.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use ctxrt::ErrorKind;

pub const STATUSES: &str = "Exit status: 0 done, 1 the device or kernel failed, 2 bad usage or input.";

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    Device(String),
    Input(String),
}

impl Failure {
    /// Says what the failure is about.
    pub fn about(self, subject: impl Display) -> Self {
        match self {
            Self::Device(message) => Self::Device(format!("{subject}: {message}")),
            Self::Input(message) => Self::Input(format!("{subject}: {message}")),
        }
    }
}

impl From<ctxrt::Error> for Failure {
    fn from(error: ctxrt::Error) -> Self {
        use ErrorKind::*;

        let message = match (cause(&error), error.remedy()) {
            // The library's advice after a fault is for programs that go on.
            (cause, Some(remedy)) if error.kind() != DeviceFault => format!("{cause}\n  to fix: {remedy}"),
            (cause, _) => cause,
        };
        match error.kind() {
            InvalidArgument | InvalidModule | NotFound | Unsupported | NoDriver | NoDevice => Self::Input(message),
            _ => Self::Device(message),
        }
    }
}

/// An error's text without its remedy.
pub fn cause(error: &ctxrt::Error) -> String {
    let text = error.to_string();
    error.remedy().and_then(|remedy| text.strip_suffix(remedy)?.strip_suffix("; ")).unwrap_or(&text).to_owned()
}

pub fn exit_code(outcome: Outcome) -> ExitCode {
    let (status, message) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Device(message)) => (1, message),
        Err(Failure::Input(message)) => (2, message),
    };
    note(format_args!("error: {message}"));
    ExitCode::from(status)
}

/// Writes a line to standard output. A reader that has seen enough, like `head`, is no failure.
pub fn print(line: impl Display) -> Outcome {
    match writeln!(io::stdout(), "{line}") {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Input(format!("cannot write to standard output: {cause}")))
        }
        _ => Ok(()),
    }
}

/// Writes a line to standard error.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
