//! JSON text to canonical form. serde_json cannot do this: it rounds long numbers to doubles.

use super::{
    KeyError,
    form::{Form, Ignored},
};

pub(super) fn write(
    text: &[u8],
    form: &mut Form,
    ignored: Option<&Ignored>,
) -> Result<(), KeyError> {
    let text = str::from_utf8(text).map_err(|error| KeyError::Json { at: error.valid_up_to() })?;
    let mut reader = Reader { text, at: 0, form };
    reader.value(ignored)?;
    if reader.next_token().is_some() { Err(reader.invalid()) } else { Ok(()) }
}

struct Reader<'a> {
    text: &'a str,
    at: usize,
    form: &'a mut Form,
}

impl Reader<'_> {
    fn value(&mut self, ignored: Option<&Ignored>) -> Result<(), KeyError> {
        match self.next_token() {
            Some(b'{') => self.map(ignored),
            Some(b'[') => self.list(ignored),
            Some(b'"') => self.string(),
            Some(b't') => self.word("true").map(|()| self.form.boolean(true)),
            Some(b'f') => self.word("false").map(|()| self.form.boolean(false)),
            Some(b'n') => self.word("null").map(|()| self.form.null()),
            _ => self.number(),
        }
    }

    fn map(&mut self, ignored: Option<&Ignored>) -> Result<(), KeyError> {
        let open = self.form.open_map()?;
        self.items(b'}', |reader| {
            let start = reader.form.position();
            reader.string()?;
            reader.expect(b':')?;
            let key_end = reader.form.position();
            let ignored = reader.form.ignored_under(start, ignored);
            reader.value(ignored)?;
            if ignored.is_some_and(Ignored::is_whole) {
                reader.form.truncate(start);
            } else {
                reader.form.member(start, key_end);
            }
            Ok(())
        })?;
        self.form.close_map(open)
    }

    fn list(&mut self, ignored: Option<&Ignored>) -> Result<(), KeyError> {
        let open = self.form.open_list()?;
        self.items(b']', |reader| reader.value(ignored))?;
        self.form.close_list(open);
        Ok(())
    }

    /// Reads from an opening bracket to its `close`.
    fn items(
        &mut self,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), KeyError>,
    ) -> Result<(), KeyError> {
        self.at += 1;
        if self.next_token() != Some(close) {
            item(self)?;
            while self.next_token() == Some(b',') {
                self.at += 1;
                item(self)?;
            }
        }
        self.expect(close)
    }

    fn string(&mut self) -> Result<(), KeyError> {
        self.expect(b'"')?;
        let start = self.at;
        let mut escaped = false;
        loop {
            self.at += memchr::memchr2(b'"', b'\\', self.rest()).ok_or_else(|| self.invalid())?;
            if self.eat(b"\"") {
                break;
            }
            escaped = true;
            self.at += 2;
        }
        let invalid = KeyError::Json { at: start };
        let content = &self.text[start..self.at - 1];
        if escaped {
            let quoted = &self.text[start - 1..self.at];
            self.form.string(&serde_json::from_str::<String>(quoted).map_err(|_| invalid)?);
        } else if content.bytes().fold(false, |control, byte| control | (byte < b' ')) {
            return Err(invalid);
        } else {
            self.form.string(content);
        }
        Ok(())
    }

    fn number(&mut self) -> Result<(), KeyError> {
        let start = self.at;
        self.eat(b"-");
        if !self.eat(b"0") {
            self.digits()?;
        }
        if self.eat(b".") {
            self.digits()?;
        }
        if self.eat(b"eE") {
            self.eat(b"+-");
            self.digits()?;
        }
        self.form.number(&self.text.as_bytes()[start..self.at]);
        Ok(())
    }

    fn digits(&mut self) -> Result<(), KeyError> {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { Err(self.invalid()) } else { Ok(()) }
    }

    fn word(&mut self, word: &str) -> Result<(), KeyError> {
        if !self.rest().starts_with(word.as_bytes()) {
            return Err(self.invalid());
        }
        self.at += word.len();
        Ok(())
    }

    fn expect(&mut self, byte: u8) -> Result<(), KeyError> {
        self.next_token();
        if self.eat(&[byte]) { Ok(()) } else { Err(self.invalid()) }
    }

    /// Skips blanks, and shows the byte after them.
    fn next_token(&mut self) -> Option<u8> {
        while self.eat(b" \t\r\n") {}
        self.rest().first().copied()
    }

    fn eat(&mut self, any_of: &[u8]) -> bool {
        let found = self.rest().first().is_some_and(|byte| any_of.iter().any(|one| one == byte));
        self.at += usize::from(found);
        found
    }

    fn rest(&self) -> &[u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }

    fn invalid(&self) -> KeyError {
        KeyError::Json { at: self.at.min(self.text.len()) }
    }
}
