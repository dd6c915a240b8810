//! Removes the content of each event from a page of events, before the page is buffered.
//!
//! serde_json needs either the whole input or a blocking reader, so it cannot skip a value as its chunks arrive.

/// The nesting depth of an event's fields in `{"data": [{...}]}`.
const EVENT_DEPTH: usize = 3;
const CONTENT_KEY: &[u8] = br#""content""#;

#[derive(Clone, Copy, Default)]
enum Position {
    #[default]
    OutsideString,
    InString,
    AfterBackslash,
}

/// Replaces the value of each event's `content` with `null`. It does not validate the JSON, and its output does not
/// depend on how the input is split into chunks.
#[derive(Default)]
pub(crate) struct ContentFilter {
    pub output: Vec<u8>,
    position: Position,
    depth: usize,
    /// The offset in `output` of the opening quote of the last string.
    last_string_offset: usize,
    is_in_content: bool,
}

impl ContentFilter {
    pub fn push(&mut self, mut input: &[u8]) {
        while let Some(&byte) = input.first() {
            let mut length = 1;
            match self.position {
                Position::AfterBackslash => self.position = Position::InString,
                Position::InString => match byte {
                    b'"' => self.position = Position::OutsideString,
                    b'\\' => self.position = Position::AfterBackslash,
                    _ => length = memchr::memchr2(b'"', b'\\', input).unwrap_or(input.len()),
                },
                Position::OutsideString => self.apply_structural_byte(byte),
            }
            if !self.is_in_content {
                self.output.extend_from_slice(&input[..length]);
            }
            input = &input[length..];
        }
    }

    fn apply_structural_byte(&mut self, byte: u8) {
        if self.depth == EVENT_DEPTH {
            match byte {
                b',' | b'}' => self.is_in_content = false,
                b':' if self.output[self.last_string_offset..].trim_ascii_end() == CONTENT_KEY => {
                    self.output.extend_from_slice(b":null");
                    self.is_in_content = true;
                }
                _ => {}
            }
        }
        match byte {
            b'"' => (self.position, self.last_string_offset) = (Position::InString, self.output.len()),
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn generate_value(rng: &mut fastrand::Rng, depth: usize) -> Value {
        let generate_text = |rng: &mut fastrand::Rng| {
            let parts = ["content", "\"content", "\"content\":", "\\", "\"", "}", "],", "é\n", ""];
            (0..rng.usize(1..3)).map(|_| rng.choice(parts).unwrap()).collect::<String>()
        };
        match rng.u8(..if depth == 0 { 3 } else { 5 }) {
            0 => Value::Null,
            1 => rng.i32(..).into(),
            2 => generate_text(rng).into(),
            3 => (0..rng.usize(..3)).map(|_| generate_value(rng, depth - 1)).collect(),
            _ => (0..rng.usize(..4)).map(|_| (generate_text(rng), generate_value(rng, depth - 1))).collect(),
        }
    }

    #[test]
    fn only_the_content_of_events_is_removed_for_any_chunk_size() {
        for seed in 0..500 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let keys = ["a", "content", "input", "x\"content"];
            let mut generate_event =
                || Value::from_iter(keys[..rng.usize(..=4)].iter().map(|&key| (key, generate_value(rng, 3))));
            let mut page = json!({"content": "kept", "data": [generate_event(), generate_event()], "next_page": "p"});
            let input = if seed % 2 == 0 { page.to_string() } else { format!("{page:#}").replace("\": ", "\" : ") };
            page = serde_json::from_str(&input).unwrap();
            let mut filter = ContentFilter::default();
            input.as_bytes().chunks(rng.usize(1..40)).for_each(|chunk| filter.push(chunk));

            for event in page["data"].as_array_mut().unwrap() {
                event.get_mut("content").map(Value::take);
            }
            assert_eq!(serde_json::from_slice::<Value>(&filter.output).unwrap(), page, "seed {seed}");
        }
    }
}
