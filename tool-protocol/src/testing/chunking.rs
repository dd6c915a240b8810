//! Splits a byte stream into chunks, to check that a decoder's output does not depend on the chunk boundaries.

const MUTATION_COUNT: usize = 2000;
const MUTATION_SEED: u64 = 7;

/// Calls `check` with each of the 2^(n-1) partitions of n `bytes`, so `bytes` must be short.
pub fn for_each_partition(bytes: &[u8], check: impl Fn(&[&[u8]])) {
    // Bit i says whether a chunk ends after byte i.
    for mut boundary_bits in 0..1u32 << (bytes.len() - 1) {
        let is_same_chunk = |_: &u8, _: &u8| {
            let is_boundary = boundary_bits & 1 == 1;
            boundary_bits >>= 1;
            !is_boundary
        };
        check(&bytes.chunk_by(is_same_chunk).collect::<Vec<_>>());
    }
}

/// Calls `check` with `bytes` split in two at each offset, and with `bytes` in chunks of each size.
pub fn for_each_split(bytes: &[u8], check: impl Fn(&[&[u8]])) {
    for offset in 1..bytes.len() {
        check(&[&bytes[..offset], &bytes[offset..]]);
        check(&bytes.chunks(offset).collect::<Vec<_>>());
    }
}

/// Calls `check` with a reproducible series of random mutations of `sample`, each in chunks of a random size.
pub fn for_each_mutation(sample: &[u8], check: impl Fn(&[&[u8]])) {
    let mut rng = fastrand::Rng::with_seed(MUTATION_SEED);
    for _ in 0..MUTATION_COUNT {
        let mut bytes = sample.to_vec();
        for _ in 0..rng.usize(1..4) {
            let index = rng.usize(..bytes.len());
            let sample_index = rng.usize(..sample.len());
            match rng.u8(..4) {
                0 => bytes[index] = rng.u8(..),
                1 => bytes[index] = sample[sample_index],
                2 => bytes.truncate(index + 1),
                _ => drop(bytes.splice(index..index, sample[sample_index..].iter().copied())),
            }
        }
        check(&bytes.chunks(rng.usize(1..40)).collect::<Vec<_>>());
    }
}
