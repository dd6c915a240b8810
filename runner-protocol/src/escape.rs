//! Makes untrusted text, such as a file name, safe to print on one line.

use std::borrow::Cow;

/// Whether `character` is a control, line-separator or text-direction character. Those can make one name look like
/// another or like two lines, and can send commands to a terminal.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Replaces each [unprintable](is_unprintable) character with its escape sequence, such as `\n` or `\u{202e}`.
///
/// The result is borrowed exactly when `text` has no such character.
pub fn escape_unprintable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[test]
    fn escapes_control_and_text_direction_characters_only() {
        assert_eq!(escape_unprintable("\u{1b}[2J\u{9b}é\n"), r"\u{1b}[2J\u{9b}é\n");
        assert_eq!(escape_unprintable("a\u{202e}b\u{2028}"), r"a\u{202e}b\u{2028}");
        assert_matches!(escape_unprintable(r#"é "a" \ b"#), Cow::Borrowed(_));
    }
}
