//! The decoder returns the same frames however its input is split, and does not panic on any input.

use agents_api::Event;
use agents_api::sse::{Decoder, Frame, FrameTooLarge};

const SAMPLE: &[u8] = "\u{feff}event: a\ndata: {\"type\":\"agent.tool_use\",\"id\":\"é\",\"name\":\"n\"}\n\n\
    : comment\r\nevent:b\r\ndata:1\r\ndata\r\ndata:  2\r\nid: 7\r\n\r\n\
    data: nameless\n\nevent: empty\ndata:\n\n\
    event: c\rdata: x:y\r\r\
    event: unfinished\ndata: z\n"
    .as_bytes();

fn decode_chunks<'a>(
    chunks: impl IntoIterator<Item = &'a [u8]>,
    max_frame_bytes: usize,
) -> Vec<Result<Frame, FrameTooLarge>> {
    let mut decoder = Decoder::new(max_frame_bytes);
    let mut frames = Vec::new();
    for chunk in chunks {
        decoder.push(chunk);
        while let Some(frame) = decoder.next_frame().transpose() {
            frames.push(frame);
            if frames.last().is_some_and(Result::is_err) {
                return frames;
            }
        }
    }
    frames
}

#[test]
fn every_split_gives_the_same_frames() {
    let build_frame = |event: &str, data: &str| Ok(Frame { event: event.into(), data: data.into() });
    let expected = [
        build_frame("a", r#"{"type":"agent.tool_use","id":"é","name":"n"}"#),
        build_frame("b", "1\n\n 2"),
        build_frame("c", "x:y"),
    ];
    for first in 0..=SAMPLE.len() {
        for second in first..=SAMPLE.len() {
            let chunks = [&SAMPLE[..first], &SAMPLE[first..second], &SAMPLE[second..]];
            assert_eq!(decode_chunks(chunks, 1000), expected, "split at {first} and {second}");
        }
    }
    for chunk_size in 1..SAMPLE.len() {
        assert_eq!(decode_chunks(SAMPLE.chunks(chunk_size), 1000), expected);
    }
}

#[test]
fn an_unterminated_frame_exceeds_the_limit_but_repeated_comments_do_not() {
    let decode_repeated = |chunk: &'static [u8]| decode_chunks(std::iter::repeat_n(chunk, 1000), 100);
    assert_eq!(decode_repeated(b"x"), [Err(FrameTooLarge(100))]);
    assert_eq!(decode_repeated(b"data\n"), [Err(FrameTooLarge(100))]);
    assert_eq!(decode_repeated(b": ping\n"), []);
}

#[test]
fn mutated_input_gives_the_same_frames_with_and_without_splitting() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut event_count, mut error_count) = (0, 0);
    for _ in 0..5000 {
        let mut input = SAMPLE.to_vec();
        for _ in 0..rng.usize(1..8) {
            let index = rng.usize(..input.len());
            match rng.u8(..4) {
                0 => input[index] = rng.u8(..),
                1 => input.insert(index, *rng.choice(b"\r\n: ").unwrap()),
                2 => drop(input.remove(index)),
                _ => input.extend_from_within(index..),
            }
        }
        let max_frame_bytes = rng.usize(20..200);
        let unsplit_frames = decode_chunks([&input[..]], max_frame_bytes);
        assert_eq!(decode_chunks(input.chunks(rng.usize(1..20)), max_frame_bytes), unsplit_frames, "{input:?}");
        error_count += unsplit_frames.iter().filter(|frame| frame.is_err()).count();
        let events = unsplit_frames.iter().flatten().flat_map(|frame| serde_json::from_slice::<Event>(&frame.data));
        event_count += events.count();
    }
    assert!(event_count > 500 && error_count > 500, "{event_count} events, {error_count} errors");
}
