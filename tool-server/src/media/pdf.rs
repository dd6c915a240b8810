//! Checks that the model's API can open a PDF.

use hayro_syntax::{LoadPdfError, Pdf};
use memchr::memmem;

use super::error::MediaError;

/// The limit of one request to a model with a context of 200,000 tokens.
const MAX_PAGE_COUNT: usize = 100;
/// How far from the end of the file, not counting padding, PDF readers look for `%%EOF`.
const END_MARKER_WINDOW_BYTES: usize = 1024;
const ENCRYPT_KEY: &[u8] = b"/Encrypt";

pub fn validate_pdf(bytes: Vec<u8>) -> Result<(), MediaError> {
    // The parser would repair a truncated file, and decrypt one whose user password is empty.
    if !has_end_marker(&bytes) {
        return Err(MediaError::Truncated);
    }
    if has_encryption_dictionary(&bytes) {
        return Err(MediaError::EncryptedPdf);
    }
    let pdf = Pdf::new(bytes).map_err(|error| match error {
        LoadPdfError::Decryption(_) => MediaError::EncryptedPdf,
        LoadPdfError::Invalid => MediaError::InvalidPdf,
    })?;
    match pdf.pages().len() {
        0 => Err(MediaError::InvalidPdf),
        1..=MAX_PAGE_COUNT => Ok(()),
        page_count => Err(MediaError::TooManyPages { page_count, limit: MAX_PAGE_COUNT }),
    }
}

fn has_end_marker(bytes: &[u8]) -> bool {
    let end = bytes.iter().rposition(|&byte| byte != 0 && !byte.is_ascii_whitespace()).map_or(0, |offset| offset + 1);
    memmem::find(&bytes[end.saturating_sub(END_MARKER_WINDOW_BYTES)..end], b"%%EOF").is_some()
}

/// Looks for the key with a reference or a dictionary as its value. A trailer, which holds it, is never compressed.
fn has_encryption_dictionary(bytes: &[u8]) -> bool {
    memmem::find_iter(bytes, ENCRYPT_KEY).any(|offset| {
        matches!(bytes[offset + ENCRYPT_KEY.len()..].trim_ascii_start(), [b'0'..=b'9', ..] | [b'<', b'<', ..])
    })
}
