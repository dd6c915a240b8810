//! Fuzzes the decoders of a shell's output and of its exit status lines.

#![no_main]

use fuzz::split_into_chunks;
use tool_server::invariants::assert_output_invariants;

libfuzzer_sys::fuzz_target!(|input: &[u8]| assert_output_invariants(&split_into_chunks(input)));
