//! Guesses how many tokens a text has, without any model's vocabulary.

/// A word of up to this many letters is usually one token.
const LETTERS_IN_FIRST_TOKEN: u32 = 8;
const LETTERS_IN_LATER_TOKENS: u32 = 4;
const DIGITS_IN_TOKEN: u32 = 3;
const SIGNS_IN_TOKEN: u32 = 2;
/// Words in other alphabets are split into more tokens than English ones.
const EXTRA_FOR_OTHER_LETTER: f64 = 0.1;

/// The text may come in pieces that divide its words.
#[derive(Default)]
pub struct TokenCounter {
    pub tokens: f64,
    /// The kind of the last character, and how many of that kind have come in a row.
    run: (Kind, u32),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Space,
    Letter,
    Digit,
    Sign,
}

impl TokenCounter {
    pub fn push(&mut self, text: &str) {
        for letter in text.chars() {
            let kind = match letter {
                ' ' => Kind::Space,
                '0'..='9' => Kind::Digit,
                // Scripts that write no spaces, and emoji, take about a token for each character.
                _ if letter >= '\u{2e80}' => {
                    (self.tokens, self.run) = (self.tokens + 0.8, (Kind::Space, 0));
                    continue;
                }
                _ if letter.is_alphabetic() => Kind::Letter,
                _ => Kind::Sign,
            };
            let before = if self.run.0 == kind { self.run.1 } else { 0 };
            self.run = (kind, before.saturating_add(1));
            let starts_token = match kind {
                Kind::Space => before == 1,
                Kind::Letter => {
                    before == 0
                        || (before >= LETTERS_IN_FIRST_TOKEN
                            && before.is_multiple_of(LETTERS_IN_LATER_TOKENS))
                }
                Kind::Digit => before.is_multiple_of(DIGITS_IN_TOKEN),
                Kind::Sign => before.is_multiple_of(SIGNS_IN_TOKEN),
            };
            self.tokens += f64::from(u8::from(starts_token));
            if kind == Kind::Letter && !letter.is_ascii() {
                self.tokens += EXTRA_FOR_OTHER_LETTER;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_text_is_within_a_quarter_of_a_real_tokenizer() {
        // The counts are those of OpenAI's o200k_base.
        for (text, real) in [
            (
                "Rivers bend because water on the outside of a curve moves faster, and so it erodes the bank.",
                22.0,
            ),
            ("for index in range(10):\n    total += prices[index] * 1.25", 18.0),
            (
                "El agua corre más deprisa por la parte exterior de la curva, y por eso erosiona la orilla.",
                23.0,
            ),
            ("Вода на внешней стороне излучины течёт быстрее и размывает берег.", 18.0),
            ("弯道外侧的水流较快，会侵蚀河岸，而内侧会沉积泥沙。", 25.0),
        ] {
            let mut counter = TokenCounter::default();
            text.split_inclusive('e').for_each(|piece| counter.push(piece));
            assert!((counter.tokens / real - 1.0).abs() <= 0.25, "{}: {text}", counter.tokens);
        }
    }
}
