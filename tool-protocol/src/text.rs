//! Decodes a text file so that encoding it again restores every byte.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// The encoding of a text file.
#[derive(Clone, Copy)]
pub struct TextEncoding(&'static Encoding);

/// Whether `bytes` start with a byte order mark of UTF-16.
pub fn is_utf16(bytes: &[u8]) -> bool {
    Encoding::for_bom(bytes).is_some_and(|(encoding, _)| encoding != UTF_8)
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, which is kept. Anything else is decoded as Windows-1252, a superset
/// of Latin-1 that has a character for every byte, unless a NUL shows that it is binary data.
pub fn decode_text(bytes: &[u8]) -> Option<(Cow<'_, str>, TextEncoding)> {
    let decode_as = |encoding: &'static Encoding| {
        Some((encoding.decode_without_bom_handling_and_without_replacement(bytes)?, TextEncoding(encoding)))
    };
    let encoding = Encoding::for_bom(bytes).map_or(UTF_8, |(encoding, _)| encoding);
    decode_as(encoding).or_else(|| if bytes.contains(&0) { None } else { decode_as(WINDOWS_1252) })
}

impl TextEncoding {
    /// Returns `None` if this encoding lacks a character of `text`.
    pub fn encode_text(self, text: String) -> Option<Vec<u8>> {
        // encoding_rs has no encoder for UTF-16.
        if self.0 == UTF_16LE {
            Some(text.encode_utf16().flat_map(u16::to_le_bytes).collect())
        } else if self.0 == UTF_16BE {
            Some(text.encode_utf16().flat_map(u16::to_be_bytes).collect())
        } else if self.0 == UTF_8 {
            Some(text.into_bytes())
        } else {
            let (bytes, _, has_unmappable_characters) = self.0.encode(&text);
            (!has_unmappable_characters).then(|| bytes.into_owned())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoding_and_encoding_restores_every_byte() {
        let all_bytes = Vec::from_iter(1..=u8::MAX);
        for bytes in [&all_bytes[..], "\u{feff}é\0".as_bytes(), b"\xff\xfea\0\x3d\xd8\0\xde", b"\xfe\xff\0a", b""] {
            let (text, encoding) = decode_text(bytes).unwrap();
            assert_eq!(encoding.encode_text(text.into_owned()).unwrap(), bytes);
        }
        assert!(decode_text(b"\x89PNG\0").is_none());
    }
}
