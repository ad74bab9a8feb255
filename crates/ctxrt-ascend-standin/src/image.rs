//! The stand-in's "Ascend binary": an ELF file with PTX in a section.

const HEADER_BYTES: usize = 64;
const SECTION_NAMES: &[u8; 16] = b"\0.ptx\0.shstrtab\0";
const PTX_OFFSET: usize = HEADER_BYTES + SECTION_NAMES.len();
/// No real machine's number.
const MACHINE: u16 = 0xfe57;

/// Makes a binary that the stand-in loads. A launch of N blocks runs the PTX kernel as N blocks of one thread.
pub fn wrap_ptx(ptx: &[u8]) -> Vec<u8> {
    let table = (PTX_OFFSET + ptx.len()).next_multiple_of(8);
    let mut image = b"\x7fELF\x02\x01\x01".to_vec();
    image.resize(16, 0);
    // Type, machine, version, entry, program table, section table, flags, then the sizes and counts of the headers.
    put(&mut image, &[(2, 2), (MACHINE.into(), 2), (1, 4), (0, 8), (0, 8), (table, 8), (0, 4)]);
    put(&mut image, &[HEADER_BYTES, 0, 0, 64, 3, 2].map(|value| (value, 2)));
    image.extend(SECTION_NAMES);
    image.extend(ptx);
    image.resize(table + 64, 0);
    for (name, kind, offset, bytes) in [(1, 1, PTX_OFFSET, ptx.len()), (6, 3, HEADER_BYTES, SECTION_NAMES.len())] {
        put(&mut image, &[(name, 4), (kind, 4), (0, 8), (0, 8), (offset, 8), (bytes, 8), (0, 8), (1, 8), (0, 8)]);
    }
    image
}

/// The PTX of an image that `wrap_ptx` made.
pub(crate) fn unwrap_ptx(image: &[u8]) -> Option<&[u8]> {
    let size_field = image.get(image.len().checked_sub(2 * 64 - 32)?..)?.first_chunk()?;
    let ptx = image.get(PTX_OFFSET..)?.get(..usize::from_le_bytes(*size_field))?;
    (wrap_ptx(ptx) == image).then_some(ptx)
}

/// Appends each value in its width of bytes.
fn put(image: &mut Vec<u8>, fields: &[(usize, usize)]) {
    for &(value, width) in fields {
        image.extend(&value.to_le_bytes()[..width]);
    }
}
