//! Helpers that the fuzz targets share.

/// Splits `input` into chunks of 1 to 32 bytes. The sizes are derived from `input`, so the fuzzer controls them.
pub fn split_into_chunks(mut input: &[u8]) -> Vec<&[u8]> {
    let mut chunk_sizes = input.iter().rev().map(|byte| usize::from(byte % 32) + 1);
    let mut chunks = Vec::new();
    while let Some(size) = chunk_sizes.next().filter(|_| !input.is_empty()) {
        let (chunk, remaining) = input.split_at(size.min(input.len()));
        chunks.push(chunk);
        input = remaining;
    }
    chunks
}
