//! Fuzzes the frames and messages between the runner and the tool server.

#![no_main]

use fuzz::split_into_chunks;
use tool_protocol::testing::invariants::assert_framing_invariants;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert_framing_invariants(&split_into_chunks(input));
    // The input is also used as the body of one frame, because few mutations keep a length header valid.
    assert_framing_invariants(&[&(input.len() as u32).to_be_bytes(), input]);
});
