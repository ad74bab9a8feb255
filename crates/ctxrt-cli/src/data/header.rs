//! The header of an .npy file: a Python dictionary with three keys. Nothing that ctxrt reads nests, so neither does
//! this parser, and no header can make it slow or deep.

use super::{Element, Layout};

#[derive(Debug, PartialEq, Eq)]
pub struct Header {
    pub layout: Layout,
    pub big_endian: bool,
    pub fortran_order: bool,
}

impl Header {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut text = Cursor(text);
        let (mut descr, mut fortran_order, mut shape) = (None, None, None);
        text.expect("{")?;
        while !text.take("}") {
            let key = text.string()?;
            text.expect(":")?;
            match key {
                "descr" if text.take("[") => return Err("it holds records; save each field as an array".into()),
                "descr" => descr = Some(text.string()?),
                "fortran_order" if text.take("True") => fortran_order = Some(true),
                "fortran_order" => fortran_order = Some(text.expect("False").map(|()| false)?),
                "shape" => shape = Some(text.shape()?),
                _ => return Err(format!("its header has the unknown key {key:?}")),
            }
            text.separator("}")?;
        }
        let (Some(descr), Some(fortran_order), Some(shape)) = (descr, fortran_order, shape) else {
            return Err("its header lacks descr, fortran_order or shape".into());
        };
        let element = Element::from_code(descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr))
            .ok_or_else(|| format!("its type {descr:?} is not an integer, float, complex or bool that a device has"))?;
        Ok(Self { layout: Layout { element, shape }, big_endian: descr.starts_with('>'), fortran_order })
    }

    /// For little-endian, row-major data.
    pub fn text_for(Layout { element, shape }: &Layout) -> String {
        let extents = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        let (order, comma) = (if element.size() == 1 { '|' } else { '<' }, if shape.len() == 1 { "," } else { "" });
        format!("{{'descr': '{order}{}', 'fortran_order': False, 'shape': ({extents}{comma}), }}", element.code())
    }
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn take(&mut self, token: &str) -> bool {
        self.0 = self.0.trim_start();
        self.0.strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        if self.take(token) { Ok(()) } else { Err(self.damaged()) }
    }

    /// A comma, which may be left out before `end`.
    fn separator(&mut self, end: &str) -> Result<(), String> {
        if self.take(",") || self.0.starts_with(end) { Ok(()) } else { Err(self.damaged()) }
    }

    fn string(&mut self) -> Result<&'a str, String> {
        let quote = ["'", "\""].into_iter().find(|quote| self.take(quote));
        let (string, rest) = quote.and_then(|quote| self.0.split_once(quote)).ok_or_else(|| self.damaged())?;
        self.0 = rest;
        Ok(string)
    }

    fn shape(&mut self) -> Result<Vec<usize>, String> {
        let mut shape = Vec::new();
        self.expect("(")?;
        while !self.take(")") {
            let (digits, rest) = self.0.split_at(self.0.bytes().take_while(u8::is_ascii_digit).count());
            if digits.is_empty() {
                return Err(self.damaged());
            }
            shape.push(digits.parse().map_err(|_| "it claims a size that no memory holds")?);
            if shape.len() > Layout::MAX_AXES {
                return Err(format!("it has more than {} axes", Layout::MAX_AXES));
            }
            // Python 2 marks long integers.
            self.0 = rest.strip_prefix('L').unwrap_or(rest);
            self.separator(")")?;
        }
        Ok(shape)
    }

    fn damaged(&self) -> String {
        format!("its header is damaged at {:?}", self.0.trim_end().chars().take(20).collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_writers_spellings_read_alike() {
        let plain = Header::parse("{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }  \n").unwrap();
        assert_eq!(plain.layout.to_string(), "f32[2x3]");
        for text in [
            "{\"shape\":(2,3,),\"fortran_order\":False,\"descr\":\"=f4\"}",
            " { 'descr' : 'f4' , 'fortran_order' : False , 'shape' : ( 2L , 3L ) }\r\n",
            &Header::text_for(&plain.layout),
        ] {
            assert_eq!(Header::parse(text).as_ref(), Ok(&plain), "{text}");
        }
    }

    #[test]
    fn each_flaw_is_named() {
        let many_axes = format!("{{'shape': ({})}}", "1,".repeat(65));
        for (text, cause) in [
            ("{'descr': [('x', '<f4')]}", "holds records"),
            ("{'descr': '|O', 'fortran_order': False, 'shape': ()}", "its type \"|O\""),
            ("{'descr': '<f4', 'shape': ()}", "lacks"),
            ("{'shape': (-1,)}", "damaged at \"-1,)}\""),
            ("{'shape': (1 2)}", "damaged at \"2)}\""),
            ("{'shape': (99999999999999999999999,)}", "no memory holds"),
            ("{'shape': ((((((", "damaged"),
            (&many_axes, "more than 64 axes"),
        ] {
            assert!(Header::parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
