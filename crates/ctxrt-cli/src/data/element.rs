//! The types of scalars and of array elements. Values are little-endian bytes, as devices hold them.

use std::fmt;

use ctxrt::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Boolean,
    Complex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    name: &'static str,
    /// NumPy's name, without a byte order.
    code: &'static str,
    kind: Kind,
    size: usize,
}

const fn element(name: &'static str, code: &'static str, kind: Kind, size: usize) -> Element {
    Element { name, code, kind, size }
}

/// The types that a command line can name.
const NAMED: [Element; 12] = [
    element("i8", "i1", Kind::Signed, 1),
    element("i16", "i2", Kind::Signed, 2),
    element("i32", "i4", Kind::Signed, 4),
    element("i64", "i8", Kind::Signed, 8),
    element("u8", "u1", Kind::Unsigned, 1),
    element("u16", "u2", Kind::Unsigned, 2),
    element("u32", "u4", Kind::Unsigned, 4),
    element("u64", "u8", Kind::Unsigned, 8),
    element("f16", "f2", Kind::Float, 2),
    // NumPy has no such type, and saves that of ml_dtypes as two opaque bytes.
    element("bf16", "V2", Kind::BrainFloat, 2),
    element("f32", "f4", Kind::Float, 4),
    element("f64", "f8", Kind::Float, 8),
];

const IN_FILES_ONLY: [Element; 3] = [
    element("bool", "b1", Kind::Boolean, 1),
    element("complex64", "c8", Kind::Complex, 8),
    element("complex128", "c16", Kind::Complex, 16),
];

/// A value that prints with the digits of its own type.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Integer(i128),
    Single(f32),
    Double(f64),
}

impl Element {
    pub fn named(name: &str) -> Result<Self, String> {
        NAMED.into_iter().find(|element| element.name == name).ok_or_else(|| {
            format!("{name:?} is not a type; the types are {}", NAMED.map(|element| element.name).join(", "))
        })
    }

    pub fn from_code(code: &str) -> Option<Self> {
        NAMED.into_iter().chain(IN_FILES_ONLY).find(|element| element.code == code)
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    pub fn code(self) -> &'static str {
        self.code
    }

    pub fn size(self) -> usize {
        self.size
    }

    /// The size of one number. A complex element holds two.
    pub fn number_size(self) -> usize {
        if self.kind == Kind::Complex { self.size / 2 } else { self.size }
    }

    /// Reads `number_size` bytes.
    pub fn number(self, bytes: &[u8]) -> Number {
        let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let unused = 64 - 8 * bytes.len();
        match (self.kind, bytes.len()) {
            (Kind::Signed, _) => Number::Integer((((bits << unused) as i64) >> unused).into()),
            (Kind::Unsigned | Kind::Boolean, _) => Number::Integer(bits.into()),
            (Kind::BrainFloat, _) => Number::Single(bf16::from_bits(bits as u16).into()),
            (_, 2) => Number::Single(f16::from_bits(bits as u16).into()),
            (_, 4) => Number::Single(f32::from_bits(bits as u32)),
            _ => Number::Double(f64::from_bits(bits)),
        }
    }

    /// The bytes of a written value. One that the type cannot hold is refused, not wrapped or made infinite.
    pub fn parse(self, text: &str) -> Result<Vec<u8>, String> {
        let bits = match self.kind {
            Kind::Signed | Kind::Unsigned => self.parse_integer(text)?,
            _ => self.parse_float(text)?,
        };
        Ok(bits.to_le_bytes()[..self.size].into())
    }

    fn parse_integer(self, text: &str) -> Result<u64, String> {
        let count = 1i128 << (8 * self.size);
        let least = if self.kind == Kind::Signed { -count / 2 } else { 0 };
        let value = match text.split_once(['x', 'X']) {
            Some((sign @ ("0" | "-0"), digits)) => {
                u64::from_str_radix(digits, 16).ok().map(|value| i128::from(value) * if sign == "0" { 1 } else { -1 })
            }
            _ => text.parse().ok(),
        };
        value.filter(|value| (least..least + count).contains(value)).map(|value| value as u64).ok_or_else(|| {
            format!("{} takes a whole number from {least} to {}, not {text:?}", self.name, least + count - 1)
        })
    }

    fn parse_float(self, text: &str) -> Result<u64, String> {
        let not_a_number = |_| format!("{} takes a number such as 2.5, -1e-3, inf or nan, not {text:?}", self.name);
        let double: f64 = text.parse().map_err(not_a_number)?;
        let bits = match (self.kind, self.size) {
            (Kind::BrainFloat, _) => bf16::from_f32(round_to_odd(double)).to_bits().into(),
            (_, 2) => f16::from_f32(round_to_odd(double)).to_bits().into(),
            (_, 4) => text.parse::<f32>().map_err(not_a_number)?.to_bits().into(),
            _ => double.to_bits(),
        };
        let is_written_in_digits = text.contains(|character: char| character.is_ascii_digit());
        if is_written_in_digits && self.number(&bits.to_le_bytes()[..self.size]).to_f64().is_infinite() {
            return Err(format!("{text} is too large for {}", self.name));
        }
        Ok(bits)
    }
}

/// Narrows so that a second rounding, to 16 bits, gives what one rounding would.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs())) | 1)
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Single(value) => value.into(),
            Self::Double(value) => value,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `Debug` switches to an exponent where `Display` would print hundreds of digits.
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Single(value) => write!(f, "{value:?}"),
            Self::Double(value) => write!(f, "{value:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, text: &str) -> Result<Vec<u8>, String> {
        Element::named(name)?.parse(text)
    }

    #[test]
    fn values_become_little_endian_bytes_and_read_back() {
        let cases: [(_, _, &[u8], _); 9] = [
            ("i8", "-128", &[0x80], "-128"),
            ("i16", "-0x2", &[0xfe, 0xff], "-2"),
            ("u32", "0xFF01", &[1, 0xff, 0, 0], "65281"),
            ("u64", "18446744073709551615", &[0xff; 8], "18446744073709551615"),
            ("f16", "1.5", &[0, 0x3e], "1.5"),
            ("bf16", "-2", &[0, 0xc0], "-2.0"),
            ("f32", "0.1", &0.1f32.to_le_bytes(), "0.1"),
            ("f32", "-inf", &f32::NEG_INFINITY.to_le_bytes(), "-inf"),
            ("f64", "1e300", &1e300f64.to_le_bytes(), "1e300"),
        ];
        for (name, text, bytes, printed) in cases {
            assert_eq!(parse(name, text).unwrap(), bytes, "{name}:{text}");
            assert_eq!(Element::named(name).unwrap().number(bytes).to_string(), printed);
        }
    }

    #[test]
    fn a_value_just_past_a_tie_rounds_up() {
        assert_eq!(parse("f16", "2049").unwrap(), f16::from_f32(2048.0).to_le_bytes());
        assert_eq!(parse("f16", "2049.00000001").unwrap(), f16::from_f32(2050.0).to_le_bytes());
        assert_eq!(parse("bf16", "-257.00000001").unwrap(), bf16::from_f32(-258.0).to_le_bytes());
    }

    #[test]
    fn a_value_that_does_not_fit_is_refused_with_the_range() {
        assert_eq!(parse("i8", "128").unwrap_err(), "i8 takes a whole number from -128 to 127, not \"128\"");
        for (name, text) in [("u8", "-1"), ("i32", "2.5"), ("i32", ""), ("f32", "2,5"), ("u16", "0x10000")] {
            assert!(parse(name, text).unwrap_err().contains("takes a"), "{name}:{text}");
        }
        for (name, text) in [("f16", "70000"), ("bf16", "1e39"), ("f32", "-1e39"), ("f64", "1e999")] {
            assert!(parse(name, text).unwrap_err().contains("too large"), "{name}:{text}");
        }
    }
}
