//! What a context keeps for its functions, and running one of them.

use std::any::{Any, TypeId};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};

use super::{Call, MAX_CALL_BYTES, functions};
use crate::api::context::Backing;
use crate::base::error::fail;
use crate::base::life;
use crate::base::lock::Mutex;
use crate::base::threads::{clean_up_user_state, clean_up_user_state_later, contain};
use crate::hal::{self, CallArgument, CallerChange, ErrorKind};
use crate::memory::DeviceMemory;
use crate::order::{self, Aliases, Lending, Owner, Queue, Region};
use crate::{Context, Error, Stream};

/// It lives as long as the user holds the context. What is in it holds the context too, through a handle of its own.
#[derive(Default)]
pub struct Home(OnceLock<Box<Contents>>);

struct Contents {
    context: Context,
    owner: Arc<dyn Owner>,
    states: States,
    aliases: Aliases,
    /// For a context in a worker: holds an [`InWorker`]. Each call uses it.
    token: OnceLock<Arc<Region>>,
}

type State = Arc<dyn Any + Send + Sync>;

/// One value of each type, oldest first.
#[derive(Default)]
pub struct States(Mutex<Vec<State>>);

/// Stands for the context that a worker keeps for a caller's functions, and closes it.
struct InWorker {
    id: u64,
    /// That context borrows the partition.
    backing: Backing,
    memory: Arc<DeviceMemory>,
}

impl Home {
    fn contents(&self, context: &Context) -> &Contents {
        self.0.get_or_init(|| {
            let (context, (states, aliases, token)) = (context.without_home(), Default::default());
            Box::new(Contents { owner: context.as_owner(), context, states, aliases, token })
        })
    }

    /// Runs a function on this thread. The caller has a pass, and has ordered the stream behind the memory's last uses.
    pub fn run(
        &self,
        stream: &Stream,
        name: &str,
        arguments: &[CallArgument],
        lent: &[Lending],
    ) -> hal::Result<Vec<u8>> {
        let function = functions::find(name)?;
        let Contents { context, owner, states, aliases, .. } = self.contents(stream.context());
        let _scope = context.enter().map_err(Error::into_cause)?;
        let lent = aliases.lend(&stream.queue, owner, lent)?;
        let call = Call { stream: stream.through(context, owner), arguments, lent: &lent.regions, states };
        match catch_unwind(AssertUnwindSafe(|| function(&call))) {
            Ok(Ok(bytes)) if bytes.len() > MAX_CALL_BYTES => {
                let message = format!("{name:?} returned {} bytes, above the limit of {MAX_CALL_BYTES}", bytes.len());
                Err(hal::Error::new(ErrorKind::LimitExceeded, message).with_remedy("return large data in a buffer"))
            }
            Ok(outcome) => outcome.map_err(|error| failure_of(name, error)),
            Err(payload) => {
                let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
                let message = format!("{name:?} panicked: {}", text.unwrap_or("with a value that is not text"));
                contain(|| drop(payload));
                fail(ErrorKind::Panicked, message)
            }
        }
    }

    /// The region that a call in a worker uses, so that the worker forgets the context only after it. Needs a pass.
    pub fn token_in_worker(&self, context: &Context) -> hal::Result<Arc<Region>> {
        let Contents { owner, token, .. } = self.contents(context);
        let backing = Backing { residents: None, ..context.backing()? };
        let make = || {
            Region::foreign(
                owner.clone(),
                order::Location::on_device(0),
                InWorker { id: context.tenant().id, backing, memory: context.device().memory().clone() },
                Weak::new(),
            )
        };
        Ok(token.get_or_init(make).clone())
    }

    /// For a context whose work has ended.
    pub fn drop_states(&self) {
        self.0.get().inspect(|contents| contents.drop_states());
    }

    pub fn revoke_leases(&self) {
        self.0.get().inspect(|contents| contents.context.revoke_leases());
    }
}

fn failure_of(function: &str, error: Error) -> hal::Error {
    let step = if error.kind() == ErrorKind::User { String::new() } else { format!(" in {}", error.operation()) };
    let cause = error.into_cause();
    let message = format!("{function:?} failed{step}: {}", cause.message());
    cause.with_message(message)
}

impl Contents {
    /// With the context current, as a library's handle needs, and the newest first.
    fn drop_states(&self) {
        let states = std::mem::take(&mut *self.states.0.lock());
        if !states.is_empty() {
            let _scope = self.context.enter_regardless();
            states.into_iter().rev().for_each(|state| _ = contain(|| drop(state)));
        }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let Some(contents) = self.0.take() else { return };
        if life::forked() || life::exiting() {
            life::abandon(contents);
        } else if !contents.states.0.lock().is_empty() {
            let tenant = contents.context.tenant();
            let (share, work) = (tenant.id, tenant.queues().iter().map(Queue::last).collect());
            let returning = contents.context.device().memory().begin_return();
            life::watch_for_exit_while_dropping();
            let drop_states = move || {
                let Some(_pass) = life::pass_to_drop_values() else { return life::abandon(contents) };
                contents.drop_states();
                drop((contents, returning));
            };
            order::after(work, move || clean_up_user_state_later(share, drop_states));
        }
    }
}

impl States {
    pub fn get<S: Send + Sync + 'static>(&self) -> Option<Arc<S>> {
        find(&self.0.lock())
    }

    /// Returns the value that is kept, which is an earlier one if there is any.
    pub fn keep<S: Send + Sync + 'static>(&self, state: Arc<S>) -> Arc<S> {
        let mut states = self.0.lock();
        find(&states).unwrap_or_else(|| {
            states.push(state.clone());
            state.clone()
        })
    }
}

fn find<S: Send + Sync + 'static>(states: &[State]) -> Option<Arc<S>> {
    states.iter().find(|state| (***state).type_id() == TypeId::of::<S>())?.clone().downcast().ok()
}

impl Drop for InWorker {
    fn drop(&mut self) {
        if self.backing.native.is_lost() {
            return;
        }
        let (id, backing, returning) = (self.id, self.backing.clone(), self.memory.begin_return());
        // The last hold on the partition is then the job's, and goes before `close` returns.
        self.backing.partition = None;
        clean_up_user_state(id, move || {
            // It fails only if the worker is lost.
            let _ = backing.native.hal.calls().map(|calls| calls.change_caller(id, CallerChange::Close));
            drop((backing, returning));
        });
    }
}
