//! A range of addresses and the memory behind it, as bare ids.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::account::{Account, Charge};
use super::addresses::CommonAddress;
use crate::base::error::fail;
use crate::hal::{self, ErrorKind, MemoryKind};

/// Its methods take the context that made it. It frees nothing unless `destroy` is called.
pub struct Mapping {
    pub allocation: hal::Allocation,
    pub origin: Origin,
    /// The sizes of its runs of pages, by address. Asleep, those that it will have again.
    extents: BTreeMap<u64, usize>,
    is_resident: bool,
    /// Whether it was made as a spare for a growable buffer.
    pub is_for_growable: bool,
    pub charge: Charge,
}

pub enum Origin {
    /// The back end's own allocator.
    Allocated,
    /// Only with a common address can it be shared with other processes.
    Reserved { bytes: usize, common: Option<Arc<CommonAddress>> },
    /// An unrelated process's pages.
    Imported {
        #[cfg_attr(not(unix), allow(dead_code))]
        descriptor: hal::Descriptor,
        common: Arc<CommonAddress>,
    },
}

fn on_device(address: u64, bytes: usize) -> hal::Allocation {
    hal::Allocation { kind: MemoryKind::Device, address, host_address: 0, bytes }
}

impl Mapping {
    pub fn allocate(
        hal: &dyn hal::Context,
        account: &Arc<Account>,
        kind: MemoryKind,
        bytes: usize,
    ) -> hal::Result<Self> {
        let mut charge = Charge::new(account);
        charge.add(if kind == MemoryKind::Device { bytes } else { 0 })?;
        let allocation = hal.allocate(kind, bytes)?;
        let extents = BTreeMap::from([(allocation.address, bytes)]);
        Ok(Self { allocation, origin: Origin::Allocated, extents, is_resident: true, is_for_growable: false, charge })
    }

    /// Addresses for `bytes`, with no pages yet.
    pub fn reserve(pages: &dyn hal::Pages, account: &Arc<Account>, bytes: usize, shareable: bool) -> hal::Result<Self> {
        let reserved = bytes.next_multiple_of(pages.page_size());
        let common = shareable.then(|| CommonAddress::take(reserved)).flatten();
        let address = pages.reserve(reserved, common.as_ref().map(CommonAddress::get))?;
        let origin = Origin::Reserved { bytes: reserved, common: common.map(Arc::new) };
        let (allocation, charge) = (on_device(address, bytes), Charge::new(account));
        Ok(Self { allocation, origin, extents: BTreeMap::new(), is_resident: true, is_for_growable: false, charge })
    }

    pub fn import(
        pages: &dyn hal::Pages,
        account: &Arc<Account>,
        descriptor: hal::Descriptor,
        bytes: usize,
    ) -> hal::Result<Self> {
        let Some(common) = CommonAddress::take(bytes) else {
            return fail(ErrorKind::OutOfMemory, format!("no addresses are left for {bytes} bytes"));
        };
        let shared = [hal::SharedPages { address: common.get(), bytes, descriptor }];
        // SAFETY: nothing else has the address.
        unsafe { pages.import(&shared) }?;
        let [hal::SharedPages { address, descriptor, .. }] = shared;
        let origin = Origin::Imported { descriptor, common: Arc::new(common) };
        let (allocation, charge) = (on_device(address, bytes), Charge::new(account));
        Ok(Self {
            allocation,
            origin,
            extents: BTreeMap::from([(address, bytes)]),
            is_resident: true,
            is_for_growable: false,
            charge,
        })
    }

    pub fn extents(&self) -> &BTreeMap<u64, usize> {
        &self.extents
    }

    pub fn committed(&self) -> usize {
        self.extents.values().sum()
    }

    pub fn is_resident(&self) -> bool {
        self.is_resident
    }

    pub fn common_address(&self) -> Option<&Arc<CommonAddress>> {
        match &self.origin {
            Origin::Allocated => None,
            Origin::Reserved { common, .. } => common.as_ref(),
            Origin::Imported { common, .. } => Some(common),
        }
    }

    /// # Safety
    /// It is resident, and the range is whole pages of its reservation that have no memory.
    pub unsafe fn commit(&mut self, pages: &dyn hal::Pages, address: u64, bytes: usize) -> hal::Result<()> {
        self.charge.add(bytes)?;
        // SAFETY: the caller's promise.
        unsafe { pages.commit(address, bytes, self.common_address().is_some()) }
            .inspect_err(|_| self.charge.remove(bytes))?;
        self.extents.insert(address, bytes);
        Ok(())
    }

    /// # Safety
    /// Nothing uses the extent at `address`.
    pub unsafe fn decommit(&mut self, pages: &dyn hal::Pages, address: u64) {
        if let Some(bytes) = self.extents.remove(&address).filter(|_| self.is_resident) {
            // SAFETY: it is a whole extent, and the caller's promise.
            unsafe { pages.decommit(address, bytes) };
            self.charge.remove(bytes);
        }
    }

    /// Gives up its pages, and remembers where they were.
    ///
    /// # Safety
    /// It is device memory of our own, which nothing uses until `restore` has succeeded.
    pub unsafe fn evict(&mut self, pages: &dyn hal::Pages) {
        if std::mem::replace(&mut self.is_resident, false) {
            // SAFETY: these are its extents, and the caller's promise.
            self.extents.iter().for_each(|(&address, &bytes)| unsafe { pages.decommit(address, bytes) });
            self.charge.remove(self.committed());
        }
    }

    /// Gets new pages where `evict` gave them up: all or none.
    pub fn restore(&mut self, pages: &dyn hal::Pages) -> hal::Result<()> {
        if self.is_resident {
            return Ok(());
        }
        self.charge.add(self.committed())?;
        for (&address, &bytes) in &self.extents {
            // SAFETY: the extent has no memory now. Nothing has used those before it since they got theirs.
            unsafe {
                if let Err(error) = pages.commit(address, bytes, self.common_address().is_some()) {
                    self.extents.range(..address).for_each(|(&address, &bytes)| pages.decommit(address, bytes));
                    self.charge.remove(self.committed());
                    return Err(error);
                }
            }
        }
        self.is_resident = true;
        Ok(())
    }

    /// # Safety
    /// Nothing uses it any more.
    pub unsafe fn destroy(mut self, hal: &dyn hal::Context) {
        let address = self.allocation.address;
        // SAFETY: each call undoes the one that made it, and the caller's promise.
        unsafe {
            match (&self.origin, hal.pages()) {
                (&Origin::Reserved { bytes, .. }, Some(pages)) => {
                    self.evict(pages);
                    pages.unreserve(address, bytes);
                }
                (Origin::Imported { .. }, Some(pages)) => pages.release_import(address, self.allocation.bytes),
                _ => hal.free(self.allocation),
            }
        }
    }
}
