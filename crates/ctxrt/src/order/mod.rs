//! The order of work: queues, the trackers that order their uses of memory, and how completion is noticed.

mod alias;
mod callbacks;
mod claims;
mod counters;
mod deadlock;
mod fairness;
mod fallible;
#[cfg(all(test, feature = "cpu"))]
pub mod fixture;
mod host_clock;
mod loans;
mod mappings;
mod peers;
mod point;
mod poller;
mod queue;
mod region;
mod residency;
mod sending;
mod tenant;
mod timeline;
mod timing;
pub mod trace;
mod tracker;
mod work;

pub use alias::{Aliases, Lending};
pub use callbacks::{CallbackFn, CallbackKind, callback_tenant, in_callback};
pub use claims::Claims;
pub use counters::Count;
pub use deadlock::AnnouncedWait;
pub use fairness::Fairness;
pub use fallible::{Begun, Fallible, Recorded};
pub use loans::Loans;
pub use peers::PeerLoans;
pub use point::{Point, Points, after};
pub use queue::{BRIEFLY, BatchScope, OwnedQueue, Queue, Recording, Request, Reservation};
pub use region::{Holding, Location, Owner, Passed, Region, RegionUse, Use, View};
pub use residency::{Residency, Wake};
pub use tenant::{DeviceIdentity, Tenant};
pub use tracker::Mode;
pub use work::{Code, Work};
