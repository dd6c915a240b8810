//! A text that is searched for many substrings, at a cost that for most of them does not depend on its length.

use std::collections::HashSet;
use std::sync::OnceLock;

const WINDOW_BYTES: usize = 4;

pub struct IndexedText {
    text: String,
    /// Every substring of [`WINDOW_BYTES`]. The first search builds it.
    windows: OnceLock<HashSet<[u8; WINDOW_BYTES]>>,
}

impl IndexedText {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), windows: OnceLock::new() }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn contains(&self, needle: &str) -> bool {
        let windows = self.windows.get_or_init(|| self.text.as_bytes().array_windows().copied().collect());
        needle.as_bytes().array_windows::<WINDOW_BYTES>().all(|window| windows.contains(window))
            && self.text.contains(needle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_agrees_with_a_linear_one() {
        for text in ["", "ab", "abcd bcde é"] {
            for needle in ["", "a", "x", "abcd", "abcde", "bcde é", "abcd bcde é!"] {
                assert_eq!(IndexedText::new(text).contains(needle), text.contains(needle), "{needle:?} in {text:?}");
            }
        }
    }
}
