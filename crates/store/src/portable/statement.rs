//! A statement, and its text for one database.

use sqlx::{Arguments, AssertSqlSafe, Database, Encode, IntoArguments, Type, query::Query};

use super::Value;

/// SQL with its arguments. Make one with [`statement!`](crate::statement).
///
/// The SQL may use `$1` and so on, each any number of times, and these words:
///
/// | Word | Stands for |
/// |---|---|
/// | `{now}` | The server's time |
/// | `{for_update}` | After a SELECT: in the user's transaction, it locks and sees the latest row |
/// | `{unless_present}` | After an INSERT: a row with the same `id` is left as it is |
#[derive(Clone, Debug)]
pub struct Statement {
    /// Lines that begin with `--` are left out.
    pub sql: &'static str,
    /// The arguments.
    pub values: Vec<Value>,
}

/// A [`Statement`] from its SQL, and anything that can become a [`Value`].
#[macro_export]
macro_rules! statement {
    ($sql:expr $(, $value:expr)* $(,)?) => {
        $crate::portable::Statement { sql: $sql, values: vec![$($value.into()),*] }
    };
}

/// What a database makes of the words in a [`Statement`].
#[derive(Clone, Copy)]
pub(super) struct Words {
    pub now: &'static str,
    pub for_update: &'static str,
    pub unless_present: &'static str,
}

impl Statement {
    /// Adds the statement to `text`. `add` adds one number, text or run of bytes.
    pub(super) fn write(
        &self,
        words: Words,
        text: &mut String,
        add: &mut impl FnMut(&Value, &mut String),
    ) {
        for mut line in self.sql.lines().filter(|line| !line.trim_start().starts_with("--")) {
            while let Some(at) = line.find(['$', '{']) {
                text.push_str(&line[..at]);
                let rest = &line[at + 1..];
                if line[at..].starts_with('$') {
                    let (digits, after) =
                        rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
                    let number: usize = digits.parse().expect("a number follows each `$`");
                    write_value(&self.values[number - 1], words, text, add);
                    line = after;
                } else {
                    let (word, after) = rest.split_once('}').expect("each word is closed");
                    text.push_str(match word {
                        "now" => words.now,
                        "for_update" => words.for_update,
                        "unless_present" => words.unless_present,
                        _ => unreachable!("no statement has the word {word}"),
                    });
                    line = after;
                }
            }
            text.extend([line, "\n"]);
        }
    }

    /// The statement with its arguments bound, which keeps them out of sqlx's log.
    pub(super) fn bound<DB>(&self, words: Words) -> sqlx::Result<Query<'static, DB, DB::Arguments>>
    where
        DB: Database<Arguments: IntoArguments<DB>> + sqlx::database::HasStatementCache,
        i64: for<'q> Encode<'q, DB> + Type<DB>,
        String: for<'q> Encode<'q, DB> + Type<DB>,
        Vec<u8>: for<'q> Encode<'q, DB> + Type<DB>,
    {
        let (mut text, mut arguments, mut added) =
            (String::new(), DB::Arguments::default(), Ok(()));
        self.write(words, &mut text, &mut |value, text| {
            let result = match value {
                Value::Int(number) => arguments.add(number),
                Value::Bytes(bytes) => arguments.add(bytes),
                Value::Text(words) => arguments.add(words),
                _ => unreachable!("only single values are added"),
            };
            let _ = arguments.format_placeholder(text);
            if result.is_err() {
                added = result;
            }
        });
        added.map_err(sqlx::Error::Encode)?;
        // Each length of a list is another statement, and they would crowd the user's out of the cache.
        let has_one_form =
            self.values.iter().all(|it| !matches!(it, Value::List(list) if list.len() > 1));
        Ok(sqlx::query_with(AssertSqlSafe(text), arguments).persistent(has_one_form))
    }
}

fn write_value(
    value: &Value,
    words: Words,
    text: &mut String,
    add: &mut impl FnMut(&Value, &mut String),
) {
    match value {
        Value::Null => text.push_str("NULL"),
        Value::FromNow(micros) => {
            text.extend([words.now, " + "]);
            add(&Value::Int(*micros), text);
        }
        Value::List(items) => {
            for (index, item) in items.iter().enumerate() {
                let (open, close) = if let Value::List(_) = item { ("(", ")") } else { ("", "") };
                text.extend([if index > 0 { "," } else { "" }, open]);
                write_value(item, words, text, add);
                text.push_str(close);
            }
        }
        Value::Int(_) | Value::Bytes(_) | Value::Text(_) => add(value, text),
    }
}
