//! Validates images and PDFs, and scales images, before they enter a result.
//!
//! A result stays in the session's history, so one block that the model's API refuses fails every later request.

mod error;
mod pdf;
mod raster;

use std::sync::{Mutex, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::ImageFormat;
use runner_protocol::ResourceLimits;
use tool_protocol::Block;
use tool_protocol::media::MediaFormat;

pub use self::error::MediaError;

/// The size limit of an image before it is scaled.
const MAX_SOURCE_IMAGE_BYTES: usize = 32 << 20;

/// Fails if a file of `size` bytes is too large to be read.
pub fn check_file_size(format: MediaFormat, size: u64) -> Result<(), MediaError> {
    let limit = if format == MediaFormat::Pdf { format.max_bytes() } else { MAX_SOURCE_IMAGE_BYTES };
    if size > limit as u64 { Err(MediaError::FileTooLarge { size, limit }) } else { Ok(()) }
}

/// Returns the block for `bytes`, followed by a note if the image was scaled. It blocks the thread.
pub fn convert_to_blocks(bytes: Vec<u8>, limits: &ResourceLimits) -> Result<Vec<Block>, MediaError> {
    // One file is decoded at a time, so that parallel calls do not multiply the memory.
    static DECODER_LOCK: Mutex<()> = Mutex::new(());
    let format = MediaFormat::detect(&bytes).ok_or(MediaError::UnknownFormat)?;
    check_file_size(format, bytes.len() as u64)?;
    let _decoder_guard = DECODER_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let image_format = match format {
        MediaFormat::Png => ImageFormat::Png,
        MediaFormat::Jpeg => ImageFormat::Jpeg,
        MediaFormat::Gif => ImageFormat::Gif,
        MediaFormat::WebP => ImageFormat::WebP,
        MediaFormat::Pdf => {
            let block = format.to_block(BASE64_STANDARD.encode(&bytes));
            return pdf::validate_pdf(bytes).map(|()| vec![block]);
        }
    };
    let Some(fitted) = raster::fit_image(&bytes, image_format, limits)? else {
        return Ok(vec![format.to_block(BASE64_STANDARD.encode(bytes))]);
    };
    let block = fitted.format.to_block(BASE64_STANDARD.encode(fitted.bytes));
    Ok([block].into_iter().chain(fitted.note.map(Block::text)).collect())
}
