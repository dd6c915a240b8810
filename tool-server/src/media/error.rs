//! Why an image or a PDF cannot be sent to the model.

use runner_protocol::format_bytes;

/// The model reads the message.
#[derive(Debug, thiserror::Error)]
pub enum MediaError {
    #[error("it is not a PNG, JPEG, GIF, WebP or PDF")]
    UnknownFormat,
    #[error("it is {size} bytes, over the {limit}-byte limit for its format. Shrink or split it with bash")]
    FileTooLarge { size: u64, limit: usize },
    #[error("it is incomplete, because its end marker is missing. Create or download it again")]
    Truncated,

    #[error("it is damaged ({0}). Create or download it again")]
    InvalidImage(#[from] image::ImageError),
    #[error(
        "it has {width} x {height} pixels, over the limit of {max_pixel_count} pixels or of {} decoded. \
         Crop or scale it with bash",
        format_bytes(*max_decoded_bytes)
    )]
    TooManyPixels { width: u32, height: u32, max_pixel_count: u64, max_decoded_bytes: u64 },

    #[error("it is encrypted or has a password. Write a decrypted copy with bash, or extract its text")]
    EncryptedPdf,
    #[error("it is damaged, and no page can be read. Create or download it again")]
    InvalidPdf,
    #[error("it has {page_count} pages, over the limit of {limit}. Split it with bash, or extract its text")]
    TooManyPages { page_count: usize, limit: usize },
}
