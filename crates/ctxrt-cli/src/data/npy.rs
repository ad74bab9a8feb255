//! NumPy's .npy files, of formats 1 to 3. Whatever the file's order, data in memory is little-endian and row-major.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::Layout;
use super::header::Header;

const MAGIC: &[u8] = b"\x93NUMPY";
/// Real headers take a few hundred bytes.
const MAX_HEADER_BYTES: usize = 1 << 20;
const DATA_ALIGNMENT: usize = 64;

/// The error names the file.
pub fn load(path: &Path) -> Result<(Layout, Vec<u8>), String> {
    let opened = File::open(path).map_err(|cause| cause.to_string());
    let loaded = opened.and_then(|file| read(&file, file.metadata().ok().filter(|m| m.is_file()).map(|m| m.len())));
    loaded.map_err(|cause| format!("cannot read {}: {cause}", path.display()))
}

pub fn write(mut file: impl Write, layout: &Layout, data: &[u8]) -> io::Result<()> {
    let (header, prefix) = (Header::text_for(layout), MAGIC.len() + 4);
    let length = (prefix + header.len() + 1).next_multiple_of(DATA_ALIGNMENT) - prefix;
    let header = format!("{header:width$}\n", width = length - 1);
    file.write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes(), header.as_bytes()].concat())?;
    file.write_all(data)
}

/// `file_bytes` is unknown for a pipe.
fn read(mut file: impl Read, file_bytes: Option<u64>) -> Result<(Layout, Vec<u8>), String> {
    let (Header { layout, big_endian, fortran_order }, header_bytes) = read_header(&mut file)?;
    let bytes = layout.bytes().ok_or_else(|| format!("it claims {layout}, a size that no memory holds"))?;
    let cut = |present| format!("it is cut short: {layout} takes {bytes} bytes, and it has {present}");
    // Memory is taken for what the file holds, never for what it claims.
    let mut data = match file_bytes.map(|total| total.saturating_sub(header_bytes as u64)) {
        Some(present) if present < bytes as u64 => return Err(cut(present)),
        Some(_) => with_room(bytes)?,
        None => Vec::new(),
    };
    file.by_ref().take(bytes as u64).read_to_end(&mut data).map_err(|cause| cause.to_string())?;
    if data.len() < bytes {
        return Err(cut(data.len() as u64));
    }
    if !up_to(&mut file, 1)?.is_empty() {
        return Err(format!("more follows the {bytes} bytes of its {layout}; it is damaged, or holds several arrays"));
    }
    if big_endian {
        data.chunks_exact_mut(layout.element.number_size()).for_each(<[u8]>::reverse);
    }
    let data = if fortran_order { to_row_major(&layout, &data)? } else { data };
    Ok((layout, data))
}

/// Also returns how many bytes it read.
fn read_header(file: &mut impl Read) -> Result<(Header, usize), String> {
    match &up_to(file, MAGIC.len())?[..] {
        MAGIC => {}
        [] => return Err("it is empty".into()),
        [b'P', b'K', ..] => return Err("it is a zip or .npz archive; unpack it, and name one .npy file".into()),
        start if MAGIC.starts_with(start) => return Err("it is cut short in its header".into()),
        _ => return Err("it is not an .npy file; write one with numpy.save".into()),
    }
    let mut exactly = |count| {
        Some(up_to(file, count)?).filter(|bytes| bytes.len() == count).ok_or("it is cut short in its header".to_owned())
    };
    let width = match exactly(2)?[..] {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        ref version => return Err(format!("it has format {}.{}, and ctxrt reads 1.0 to 3.0", version[0], version[1])),
    };
    let length = exactly(width)?.iter().rfold(0, |length, &byte| length << 8 | usize::from(byte));
    if length > MAX_HEADER_BYTES {
        return Err(format!("it claims a header of {length} bytes, and the limit is {MAX_HEADER_BYTES}"));
    }
    Ok((Header::parse(&String::from_utf8_lossy(&exactly(length)?))?, MAGIC.len() + 2 + width + length))
}

fn up_to(file: &mut impl Read, count: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    file.take(count as u64).read_to_end(&mut bytes).map_err(|cause| cause.to_string())?;
    Ok(bytes)
}

fn with_room(bytes: usize) -> Result<Vec<u8>, String> {
    let mut data = Vec::new();
    data.try_reserve_exact(bytes).map_err(|_| format!("its {bytes} bytes do not fit in memory"))?;
    Ok(data)
}

fn to_row_major(Layout { element, shape }: &Layout, data: &[u8]) -> Result<Vec<u8>, String> {
    let size = element.size();
    let strides: Vec<_> = (0..shape.len()).map(|axis| size * shape[..axis].iter().product::<usize>()).collect();
    let (mut rows, mut index, mut offset) = (with_room(data.len())?, vec![0; shape.len()], 0);
    while rows.len() < data.len() {
        rows.extend_from_slice(&data[offset..offset + size]);
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            offset += strides[axis];
            if index[axis] < shape[axis] {
                break;
            }
            offset -= strides[axis] * std::mem::take(&mut index[axis]);
        }
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(format: u8, descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
        let length = (header.len() as u32).to_le_bytes();
        [MAGIC, &[format, 0], &length[..if format == 1 { 2 } else { 4 }], header.as_bytes(), data].concat()
    }

    /// Reads it as a file and as a pipe, which must agree.
    fn read_back(file: &[u8]) -> Result<Vec<u8>, String> {
        let result = read(file, Some(file.len() as u64));
        assert_eq!(read(file, None), result);
        result.map(|(_, data)| data)
    }

    #[test]
    fn every_format_and_order_gives_row_major_little_endian_data() {
        let expected: Vec<_> = (0..12u16).flat_map(u16::to_le_bytes).collect();
        let columns = [0u16, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11];
        for format in 1..=3 {
            for (descr, fortran, data) in [
                ("<u2", "False", expected.clone()),
                (">u2", "False", (0..12u16).flat_map(u16::to_be_bytes).collect()),
                ("<u2", "True", columns.map(u16::to_le_bytes).concat()),
                (">u2", "True", columns.map(u16::to_be_bytes).concat()),
            ] {
                assert_eq!(read_back(&file(format, descr, fortran, "(2, 3, 2)", &data)).unwrap(), expected);
            }
        }
    }

    #[test]
    fn complex_numbers_swap_part_by_part_and_odd_shapes_are_read() {
        assert_eq!(
            read_back(&file(1, ">c8", "True", "()", &[1, 2, 3, 4, 5, 6, 7, 8])).unwrap(),
            [4, 3, 2, 1, 8, 7, 6, 5]
        );
        assert_eq!(read_back(&file(1, "<f4", "True", "(3, 0, 2)", &[])).unwrap(), b"");
    }

    #[test]
    fn a_file_cut_anywhere_says_so() {
        let whole = file(2, "<i2", "False", "(2,)", &[1, 2, 3, 4]);
        for length in 1..whole.len() {
            assert!(read_back(&whole[..length]).unwrap_err().contains("cut short"), "{length}");
        }
    }

    #[test]
    fn absurd_claims_take_no_memory() {
        for (file, cause) in [
            (file(1, "<f8", "False", "(1000000000000000,)", &[0; 8]), "takes 8000000000000000 bytes, and it has 8"),
            (file(1, "<f8", "False", "(4294967296, 4294967296)", &[]), "no memory holds"),
            (file(1, "<f8", "True", "(4294967296, 4294967296, 0)", &[]), "no memory holds"),
            ([MAGIC, &[2, 0], &[0xff; 4]].concat(), "claims a header of 4294967295 bytes"),
            (file(4, "<f8", "False", "()", &[0; 8]), "format 4.0"),
            (file(1, "|u1", "False", "(1,)", &[0; 2]), "more follows"),
        ] {
            assert!(read_back(&file).unwrap_err().contains(cause), "{cause}");
        }
    }

    #[test]
    fn written_files_are_the_bytes_that_numpy_writes() {
        let numpy = file(1, "<i2", "False", "(2,)", &[]);
        let mut written = Vec::new();
        write(&mut written, &read_header(&mut &numpy[..]).unwrap().0.layout, &[1, 0, 2, 0]).unwrap();
        let header = format!("{:117}\n", "{'descr': '<i2', 'fortran_order': False, 'shape': (2,), }");
        assert_eq!(written, [b"\x93NUMPY\x01\0\x76\0", header.as_bytes(), &[1, 0, 2, 0]].concat());
    }
}
