//! Decodes an image to validate it, and scales or compresses it if it exceeds a limit of the model's API.

use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};
use memchr::memmem;
use runner_protocol::ResourceLimits;
use tool_protocol::media::MediaFormat;

use super::error::MediaError;

/// The API accepts 8,000 pixels only in a request with at most 20 images, and a history can have more.
const MAX_SIDE_PIXELS: u32 = 2000;
const MAX_PIXEL_COUNT: u64 = 64_000_000;
const MAX_DECODED_BYTES: u64 = 256 << 20;
/// A decoded image may take this fraction of the sandbox's memory limit. Some decoders need twice as much again.
const MEMORY_LIMIT_DIVISOR: u64 = 8;
const JPEG_QUALITIES: [u8; 3] = [85, 60, 25];
const JPEG_START_OF_SCAN: u8 = 0xda;
const JPEG_END_OF_IMAGE: &[u8] = b"\xff\xd9";

/// An image that was encoded again to fit the limits.
pub struct FittedImage {
    pub format: MediaFormat,
    pub bytes: Vec<u8>,
    /// Gives the original size, if the image was scaled.
    pub note: Option<String>,
}

/// Returns `None` if `bytes` are valid and within the limits as they are. Of an animation, one frame is decoded.
pub fn fit_image(
    bytes: &[u8],
    format: ImageFormat,
    limits: &ResourceLimits,
) -> Result<Option<FittedImage>, MediaError> {
    let (mut image, orientation) = decode_image(bytes, format, limits)?;
    let (width, height) = (image.width(), image.height());
    let needs_scaling = width.max(height) > MAX_SIDE_PIXELS;
    if !needs_scaling && bytes.len() <= MediaFormat::Png.max_bytes() {
        return Ok(None);
    }
    let mut note = None;
    if needs_scaling {
        // Unlike `resize`, this allocates no intermediate image.
        image = image.thumbnail(MAX_SIDE_PIXELS, MAX_SIDE_PIXELS);
        note = Some(format!(
            "[The image was scaled from {width} x {height} to {} x {} pixels. Crop it with bash to see more detail.]",
            image.width(),
            image.height()
        ));
    }
    // The new file has no Exif data.
    image.apply_orientation(orientation);
    let (format, bytes) = encode_image(image, format)?;
    Ok(Some(FittedImage { format, bytes, note }))
}

fn decode_image(
    bytes: &[u8],
    format: ImageFormat,
    limits: &ResourceLimits,
) -> Result<(DynamicImage, Orientation), MediaError> {
    let max_decoded_bytes = MAX_DECODED_BYTES.min(limits.memory_bytes.unwrap_or(u64::MAX) / MEMORY_LIMIT_DIVISOR);
    let mut decoder_limits = Limits::default();
    decoder_limits.max_alloc = Some(max_decoded_bytes);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(decoder_limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXEL_COUNT || decoder.total_bytes() > max_decoded_bytes {
        return Err(MediaError::TooManyPixels { width, height, max_pixel_count: MAX_PIXEL_COUNT, max_decoded_bytes });
    }
    // The JPEG decoder would fill in the missing part.
    if format == ImageFormat::Jpeg && is_truncated_jpeg(bytes) {
        return Err(MediaError::Truncated);
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((DynamicImage::from_decoder(decoder)?, orientation))
}

/// Skips the segments before the image data, because one of them can hold a thumbnail with its own end marker.
fn is_truncated_jpeg(bytes: &[u8]) -> bool {
    let mut remaining = bytes.get(2..).unwrap_or_default();
    while let &[0xff, marker, length_high, length_low, ..] = remaining
        && !matches!(marker, JPEG_START_OF_SCAN | 0xff)
    {
        let segment_bytes = 2 + usize::from(u16::from_be_bytes([length_high, length_low]));
        remaining = remaining.get(segment_bytes..).unwrap_or_default();
    }
    memmem::find(remaining, JPEG_END_OF_IMAGE).is_none()
}

/// Prefers PNG, which keeps text sharp, unless the source is a JPEG.
fn encode_image(image: DynamicImage, source_format: ImageFormat) -> Result<(MediaFormat, Vec<u8>), MediaError> {
    let limit = MediaFormat::Png.max_bytes();
    let mut bytes = Vec::new();
    if source_format != ImageFormat::Jpeg {
        image.write_with_encoder(PngEncoder::new(&mut bytes))?;
        if bytes.len() <= limit {
            return Ok((MediaFormat::Png, bytes));
        }
    }
    let pixels = image.into_rgb8();
    for quality in JPEG_QUALITIES {
        bytes.clear();
        pixels.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, quality))?;
        if bytes.len() <= limit {
            return Ok((MediaFormat::Jpeg, bytes));
        }
    }
    Err(MediaError::FileTooLarge { size: bytes.len() as u64, limit })
}
