//! The program's functions, by name.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::Call;
use crate::base::error::fail;
use crate::base::lock::Mutex;
use crate::{ErrorKind, Result, hal};

pub type Function = Arc<dyn Fn(&Call<'_>) -> Result<Vec<u8>> + Send + Sync>;

static REGISTERED: Mutex<BTreeMap<String, Function>> = Mutex::new(BTreeMap::new());

/// Functions that [`Stream::call`](crate::Stream::call) can run by name, in this process or in its workers.
///
/// A closure cannot cross to another process, but a worker is this same program, so a name can. Register the same
/// functions whenever `main` starts. What a function captures, and every static, is each process's own.
#[derive(Default)]
#[must_use = "call `serve_if_worker` to register the functions"]
pub struct Functions(BTreeMap<String, Function>);

/// What a function can return: nothing, or bytes.
pub trait Returned: sealed::IntoBytes {}

impl<T: sealed::IntoBytes> Returned for T {}

mod sealed {
    pub trait IntoBytes {
        fn into_bytes(self) -> Vec<u8>;
    }

    impl IntoBytes for () {
        fn into_bytes(self) -> Vec<u8> {
            Vec::new()
        }
    }

    impl IntoBytes for Vec<u8> {
        fn into_bytes(self) -> Vec<u8> {
            self
        }
    }
}

impl Functions {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a function, in place of any other of that name.
    pub fn with<R: Returned>(
        mut self,
        name: impl Into<String>,
        function: impl Fn(&Call<'_>) -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        self.0.insert(name.into(), Arc::new(move |call| function(call).map(R::into_bytes)));
        self
    }

    /// Registers the functions, beside any earlier ones, and then does what [`crate::serve_if_worker`] does.
    ///
    /// Call it first thing in `main`.
    pub fn serve_if_worker(self) {
        let mut registered = REGISTERED.lock();
        let replaced: Vec<_> = self.0.into_iter().filter_map(|(name, new)| registered.insert(name, new)).collect();
        drop(registered);
        drop(replaced);
        crate::serve_if_worker();
        crate::base::life::watch_for_exit_of_main_thread();
    }
}

pub fn find(name: &str) -> hal::Result<Function> {
    super::request::check_name(name)?;
    let registered = REGISTERED.lock();
    if let Some(function) = registered.get(name) {
        return Ok(function.clone());
    }
    if registered.is_empty() {
        let missing = hal::Error::new(ErrorKind::NotFound, format!("there is no function {name:?}, nor any other"));
        return Err(missing.with_remedy("register it with `Functions`, first in `main` of the program that runs it"));
    }
    fail(ErrorKind::NotFound, format!("there is no function {name:?}, only {:?}", Vec::from_iter(registered.keys())))
}

impl fmt::Debug for Functions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
