//! A module's bytes, in the one form that back ends and the cache see.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use crate::ErrorKind;
use crate::error::fail;
use crate::hal::{self, ImageFormat};

/// The largest module that [`Context::load_module`](crate::Context::load_module) takes, in bytes.
pub const MAX_MODULE_BYTES: usize = 256 << 20;
/// Drivers' parsers recurse on brackets, so deep nesting could overflow the caller's stack.
const MAX_NESTING: usize = 64;

#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    /// Computed once, before the cache's lock is taken.
    hash: u64,
    optimization: Option<u32>,
    bytes: Arc<Vec<u8>>,
}

impl Image {
    pub fn new(file: &[u8], optimization: Option<u32>) -> hal::Result<Self> {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        if file.len() > MAX_MODULE_BYTES {
            return fail(
                ErrorKind::InvalidModule,
                format!("the module has {} bytes, and the limit is {MAX_MODULE_BYTES}", file.len()),
            );
        }
        let bytes = match ImageFormat::of(file) {
            ImageFormat::Ptx => checked_ptx(file)?,
            ImageFormat::Elf | ImageFormat::Fatbin => file.to_vec(),
        };
        Ok(Self { hash: HASHER.hash_one(&bytes), optimization, bytes: Arc::new(bytes) })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn optimization(&self) -> Option<u32> {
        self.optimization
    }

    /// Adds a remedy to a back end's refusal of text that is no PTX at all, such as a path or CUDA source.
    pub fn explain(&self, error: hal::Error) -> hal::Error {
        const DIRECTIVE: &[u8] = b".version";
        let is_other_text = error.kind() == ErrorKind::InvalidModule
            && error.remedy().is_none()
            && matches!(ImageFormat::of(&self.bytes), ImageFormat::Ptx)
            && !self.bytes.windows(DIRECTIVE.len()).any(|window| window == DIRECTIVE);
        if !is_other_text {
            return error;
        }
        error.with_remedy("pass a module's contents, not its path; CUDA source goes through Device::compile first")
    }
}

impl Hash for Image {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.hash.hash(state);
    }
}

fn checked_ptx(file: &[u8]) -> hal::Result<Vec<u8>> {
    let utf16 = |text: &[u8], low: usize| -> Vec<u8> {
        text.chunks_exact(2).map(|unit| if unit[1 - low] == 0 { unit[low] } else { b'?' }).collect()
    };
    let text = match file {
        [0xef, 0xbb, 0xbf, text @ ..] => to_ascii(text),
        [0xff, 0xfe, text @ ..] => to_ascii(&utf16(text, 0)),
        [0xfe, 0xff, text @ ..] => to_ascii(&utf16(text, 1)),
        text => to_ascii(text),
    };
    if text.trim_ascii().is_empty() {
        return fail(ErrorKind::InvalidModule, "the module is empty");
    }
    check_nesting(&text).map(|()| text)
}

/// Other bytes become `?`, which is harmless in a comment or a file name, and an error with its line elsewhere.
fn to_ascii(text: &[u8]) -> Vec<u8> {
    let text = &text[..text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let ascii = text.iter().enumerate().filter_map(|(index, &byte)| match byte {
        b'\r' if text.get(index + 1) == Some(&b'\n') => None,
        b'\r' => Some(b'\n'),
        0 | 0x80.. => Some(b'?'),
        _ => Some(byte),
    });
    let mut result = Vec::with_capacity(text.len());
    result.extend(ascii);
    result
}

fn check_nesting(text: &[u8]) -> hal::Result<()> {
    let (mut depth, mut rest) = (0usize, text);
    fn skip_past<'a>(text: &'a [u8], end: &[u8]) -> &'a [u8] {
        text.windows(end.len()).position(|window| window == end).map_or(&[], |index| &text[index + end.len()..])
    }
    loop {
        rest = match rest {
            [] => return Ok(()),
            [b'/', b'/', tail @ ..] => skip_past(tail, b"\n"),
            [b'/', b'*', tail @ ..] => skip_past(tail, b"*/"),
            [b'"', tail @ ..] => {
                tail.iter().position(|byte| b"\"\n".contains(byte)).map_or(&[], |end| &tail[end + 1..])
            }
            [b'{' | b'(' | b'[', ..] if depth == MAX_NESTING => {
                let line = 1 + text[..text.len() - rest.len()].iter().filter(|&&byte| byte == b'\n').count();
                return fail(
                    ErrorKind::InvalidModule,
                    format!("line {line}: brackets nest deeper than the limit of {MAX_NESTING}"),
                );
            }
            [byte, tail @ ..] => {
                match byte {
                    b'{' | b'(' | b'[' => depth += 1,
                    b'}' | b')' | b']' => depth = depth.saturating_sub(1),
                    _ => {}
                }
                tail
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encodings_of_one_text_give_one_image() {
        let plain = b".version 8.0\n// ?\n.target sm_50\n";
        let utf16: Vec<u8> = "\u{feff}.version 8.0\r\n// \u{3b1}\r\n.target sm_50\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for file in [
            &b"\xef\xbb\xbf.version 8.0\r\n// \xe9\r\n.target sm_50\r\n\0"[..],
            b".version 8.0\r// \0\r.target sm_50\r",
            &utf16,
        ] {
            assert_eq!(Image::new(file, None).unwrap().bytes(), plain);
        }
    }

    #[test]
    fn only_brackets_in_code_count_as_nesting() {
        let brackets = "{".repeat(MAX_NESTING + 1);
        assert!(Image::new(format!("// {brackets}\n/* {brackets} */ \"{brackets}\"").as_bytes(), None).is_ok());
        let error = Image::new(format!("\n\n{brackets}").as_bytes(), None).err().unwrap();
        assert_eq!(error.message(), "line 3: brackets nest deeper than the limit of 64");
    }
}
