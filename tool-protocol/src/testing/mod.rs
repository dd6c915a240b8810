//! Support for the tests and the fuzz targets of the stream decoders.

pub mod chunking;
pub mod invariants;
