//! What has to be read from a module's bytes before, or instead of, the driver.

use crate::boundary::{Result, array, checked, text};

const ELF_MAGIC: [u8; 4] = *b"\x7fELF";
const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();

pub fn is_binary(image: &[u8]) -> bool {
    image.starts_with(&ELF_MAGIC) || image.starts_with(&FATBIN_MAGIC)
}

/// The image at `data`, for a caller that gave no size: LLVM's library never needed one.
///
/// # Safety
/// `data` is null, or a whole cubin, fat binary or NUL-ended text is there for `'a`.
pub unsafe fn measure<'a>(data: *const u8) -> Result<&'a [u8]> {
    // SAFETY: neither magic number has a NUL, and a cubin's or a fat binary's header has one soon after it.
    let start = unsafe { text("module", data.cast()) }?;
    let field = |offset: usize, width: usize| {
        // SAFETY: only fields of the header that the magic number announces are read.
        let bytes = unsafe { std::slice::from_raw_parts(data.add(offset), width) };
        bytes.iter().rev().fold(0u64, |value, &byte| value << 8 | u64::from(byte))
    };
    let table_end = |offset, entry| field(offset, 8).saturating_add(field(entry, 2) * field(entry + 2, 2));
    let size = match start {
        // A cubin ends with its tables of sections and segments.
        _ if start.starts_with(&ELF_MAGIC) => table_end(0x20, 0x36).max(table_end(0x28, 0x3a)),
        _ if start.starts_with(&FATBIN_MAGIC) => field(6, 2).saturating_add(field(8, 8)),
        _ => return Ok(start),
    };
    // SAFETY: the caller's promise that the image is whole.
    unsafe { array("module", data, checked::<isize, _>("size in the module's header", size)? as usize) }
}

/// The size of each parameter of a kernel in PTX text. Drivers before CUDA 12.4 do not tell.
pub fn parameter_sizes(ptx: &[u8], kernel: &str) -> Option<Vec<usize>> {
    let code: Vec<_> = str::from_utf8(ptx).ok()?.lines().filter_map(|line| line.split("//").next()).collect();
    let code = code.join(" ");
    let list = code.split(".entry").skip(1).find_map(|entry| {
        let after_name = entry.trim_start().strip_prefix(kernel)?.trim_start();
        if after_name.starts_with(['{', '.']) { Some("") } else { after_name.strip_prefix('(')?.split(')').next() }
    })?;
    let size = |parameter: &str| {
        let bits = |word: &str| word.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok();
        let bits = parameter.split('.').skip(1).find_map(|part| bits(part.split_whitespace().next()?))?;
        let count = match parameter.split(['[', ']']).nth(1) {
            Some(count) => count.trim().parse().ok()?,
            None => 1,
        };
        (bits / 8).checked_mul(count)
    };
    list.split(',').filter(|parameter| !parameter.trim().is_empty()).map(size).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_are_read_from_ptx() {
        let ptx = b"// .entry f(.param .u8 x)\n.entry f2() {}\n.entry bare {}\n.visible .entry f(\n\
            .param .u64 .ptr .align 1 a, // one, two\n.param .f32 b,\n.param .align 16 .b8 c[48])\n{}";
        assert_eq!(parameter_sizes(ptx, "f"), Some(vec![8, 4, 48]));
        assert_eq!(parameter_sizes(ptx, "f2"), Some(vec![]));
        assert_eq!(parameter_sizes(ptx, "bare"), Some(vec![]));
        assert_eq!(parameter_sizes(ptx, "g"), None);
    }

    #[test]
    fn images_are_measured_by_their_headers() {
        // SAFETY: each image below is as long as its header says.
        let size = |image: &[u8]| unsafe { measure(image.as_ptr()) }.unwrap().len();
        let mut cubin = [0; 512];
        cubin[..4].copy_from_slice(&ELF_MAGIC);
        (cubin[0x28], cubin[0x3a], cubin[0x3c]) = (100, 64, 2);
        assert_eq!(size(&cubin), 228);
        (cubin[0x20], cubin[0x36], cubin[0x38]) = (228, 56, 3);
        assert_eq!(size(&cubin), 396);
        let mut fatbin = [0; 64];
        fatbin[..4].copy_from_slice(&FATBIN_MAGIC);
        (fatbin[4], fatbin[6], fatbin[8]) = (1, 16, 40);
        assert_eq!(size(&fatbin), 56);
        assert_eq!(size(b".version\0more"), 8);
    }
}
