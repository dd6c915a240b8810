//! The image and document formats that a result may contain.

use crate::tool_output::Block;

/// The number of leading bytes that [`MediaFormat::detect`] needs.
pub const SIGNATURE_BYTES: usize = 12;
/// Equals 5 MiB after base64 encoding.
const MAX_IMAGE_BYTES: usize = 3_932_160;
const MAX_PDF_BYTES: usize = 20 << 20;

/// A format that the model can view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MediaFormat {
    Png,
    Jpeg,
    Gif,
    WebP,
    Pdf,
}

impl MediaFormat {
    /// Detects the format from the file signature at the start of `bytes`.
    ///
    /// A file extension or a declared media type is not reliable enough: one block with the wrong media type makes
    /// every later model request of the session fail.
    pub fn detect(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Some(Self::Png),
            [0xff, 0xd8, 0xff, ..] => Some(Self::Jpeg),
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some(Self::Gif),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some(Self::WebP),
            [b'%', b'P', b'D', b'F', b'-', ..] => Some(Self::Pdf),
            _ => None,
        }
    }

    /// The size limit of a file in this format, before base64 encoding.
    pub fn max_bytes(self) -> usize {
        match self {
            Self::Png | Self::Jpeg | Self::Gif | Self::WebP => MAX_IMAGE_BYTES,
            Self::Pdf => MAX_PDF_BYTES,
        }
    }

    /// Wraps `base64_data` in the block type and the media type of this format.
    pub fn to_block(self, base64_data: String) -> Block {
        match self {
            Self::Png => Block::image("image/png", base64_data),
            Self::Jpeg => Block::image("image/jpeg", base64_data),
            Self::Gif => Block::image("image/gif", base64_data),
            Self::WebP => Block::image("image/webp", base64_data),
            Self::Pdf => Block::document("application/pdf", base64_data),
        }
    }
}
