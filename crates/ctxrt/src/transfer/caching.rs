//! Copying with regard to the CPU's caches.
//!
//! The device reaches a staging slot at half its speed or less while the slot's lines lie in the private caches of the
//! cores that copied it. So a large copy leaves them in memory, or in the shared cache.

/// Below these sizes a transfer loses more on the host than the device gains.
const STREAM_UPLOADS_FROM: usize = 256 << 10;
const DEMOTE_DOWNLOADS_FROM: usize = 1 << 20;
/// A transfer of this size would only push other data out of the cache.
const LARGE: usize = 16 << 20;

/// Hints, which only x86-64 takes.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct Caching {
    /// Whether to write past the cache.
    pub stream_target: bool,
    /// Whether to push what was read out of this core's cache.
    pub demote_source: bool,
    pub is_large: bool,
}

impl Caching {
    pub fn for_upload(bytes: usize) -> Self {
        Self { stream_target: bytes >= STREAM_UPLOADS_FROM, demote_source: false, is_large: bytes >= LARGE }
    }

    pub fn for_download(bytes: usize) -> Self {
        let is_large = bytes >= LARGE;
        Self { stream_target: is_large, demote_source: bytes >= DEMOTE_DOWNLOADS_FROM, is_large }
    }

    /// The hints for a thread that has no helper, which the device outruns whatever the caches hold.
    pub fn alone(self) -> Self {
        Self { stream_target: self.stream_target && self.is_large, demote_source: false, ..self }
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn copy(self, to: *mut u8, from: *const u8, bytes: usize) {
        #[cfg(target_arch = "x86_64")]
        if self.stream_target || self.demote_source {
            // SAFETY: as the caller promises.
            return unsafe { x86::copy(self, to, from, bytes) };
        }
        // SAFETY: as the caller promises.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __cpuid_count, __m128i, _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
    };
    use std::sync::LazyLock;

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    /// Small enough for its lines to be in the first cache still when they are demoted.
    const STRETCH: usize = 32 << 10;

    #[allow(unused_unsafe, reason = "older compilers ask for it")]
    // SAFETY: every x86-64 processor has `cpuid`.
    static HAS_CLDEMOTE: LazyLock<bool> =
        LazyLock::new(|| unsafe { __cpuid_count(0, 0).eax >= 7 && __cpuid_count(7, 0).ecx & (1 << 25) != 0 });

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    pub unsafe fn copy(caching: super::Caching, to: *mut u8, from: *const u8, bytes: usize) {
        let demotes = caching.demote_source && *HAS_CLDEMOTE;
        // SAFETY: the stretches make up the ranges. Demoting is a hint, and changes no data. The fence orders streaming
        // stores before whatever tells another thread, or the device, that the copy is done.
        unsafe {
            for offset in (0..bytes).step_by(STRETCH) {
                let (to, from, bytes) = (to.add(offset), from.add(offset), STRETCH.min(bytes - offset));
                if caching.stream_target {
                    stream(to, from, bytes)
                } else {
                    to.copy_from_nonoverlapping(from, bytes)
                }
                for line in (0..if demotes { bytes } else { 0 }).step_by(LINE) {
                    std::arch::asm!("cldemote [{}]", in(reg) from.add(line), options(nostack, preserves_flags, readonly));
                }
            }
            _mm_sfence();
        }
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`], and a store fence must follow before the target is used.
    unsafe fn stream(to: *mut u8, from: *const u8, bytes: usize) {
        let head = (to.addr().wrapping_neg() % LINE).min(bytes);
        let tail = head + (bytes - head) / LINE * LINE;
        // SAFETY: the three parts make up the ranges, and the streaming stores are aligned. A prefetch cannot fault.
        unsafe {
            to.copy_from_nonoverlapping(from, head);
            for line in (head..tail).step_by(LINE) {
                _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(line + PAGE).cast());
                for offset in (line..line + LINE).step_by(size_of::<__m128i>()) {
                    _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(from.add(offset).cast()));
                }
            }
            to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
        }
    }
}
