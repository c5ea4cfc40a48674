//! What the words of a statement say that it may do to its transaction.
//!
//! sqlx does not tell whether the server is still in a transaction, and asking after each statement
//! would double the round trips.

/// The databases differ in their quotes and comments, and in what ends a transaction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    Standard,
    #[cfg_attr(not(feature = "mysql"), allow(dead_code))]
    MySql,
}

/// What some SQL may do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Effects {
    /// It has more than one statement.
    pub is_batch: bool,
    /// It has a COMMIT or a ROLLBACK of its own.
    pub ends_transaction: bool,
    /// It would commit what came before it, as DDL does on MySQL.
    pub commits_implicitly: bool,
    /// Its first word is INSERT, UPDATE, DELETE or MERGE.
    pub begins_with_write: bool,
    /// It does more than read, unless that is in a function.
    pub may_write: bool,
    pub calls_function: bool,
    /// Only the server can tell what it did: to the limit on statements, or on MySQL, to the transaction.
    pub needs_check: bool,
    pub may_set_isolation: bool,
    /// It goes back to a savepoint.
    pub may_rewind: bool,
}

impl Effects {
    /// Of whatever may be run on a connection that is lent.
    pub const UNSEEN: Self = Self {
        is_batch: false,
        ends_transaction: false,
        begins_with_write: false,
        may_write: true,
        calls_function: true,
        commits_implicitly: false,
        needs_check: true,
        may_set_isolation: true,
        may_rewind: true,
    };

    pub fn of(sql: &str, syntax: Syntax) -> Self {
        const WRITES: [&str; 4] = ["insert", "update", "delete", "merge"];
        const READS: [&str; 9] =
            ["select", "with", "values", "table", "show", "set", "savepoint", "release", "("];
        const COMMITS_ON_MYSQL: [&str; 17] = [
            "alter",
            "begin",
            "cache",
            "check",
            "create",
            "drop",
            "flush",
            "grant",
            "install",
            "lock",
            "optimize",
            "rename",
            "repair",
            "revoke",
            "start",
            "truncate",
            "uninstall",
        ];
        const PLAIN_ON_MYSQL: [&str; 6] =
            ["replace", "explain", "describe", "do", "rollback", "commit"];
        let (mut effects, tokens) = (Self::default(), Vec::from_iter(Tokens(sql, syntax)));
        // The body of a trigger or a function has semicolons of its own, and closes with END.
        let mut in_body = false;
        let statements = tokens.split(|token| *token == ";").filter(|words| !words.is_empty());
        for (index, words) in statements.enumerate() {
            let is_any =
                |word: &str, of: &[&str]| of.iter().any(|it| it.eq_ignore_ascii_case(word));
            let starts = |of: &[&str]| is_any(words[0], of);
            let has = |of: &[&str]| words.iter().any(|word| is_any(word, of));
            if starts(&["end"]) && syntax == Syntax::Standard {
                effects.ends_transaction |= !std::mem::take(&mut in_body);
            }
            in_body |= starts(&["create"]) && has(&["begin"]);
            effects.ends_transaction |= starts(&["commit", "abort"])
                || (starts(&["rollback"]) && !has(&["to"]))
                || (starts(&["prepare"]) && has(&["transaction"]));
            effects.may_rewind |= starts(&["rollback"]);
            effects.is_batch = index > 0;
            effects.begins_with_write |= index == 0 && starts(&WRITES);
            effects.may_write |= !starts(&READS) || has(&WRITES) || has(&["into"]);
            effects.calls_function |= has(&["("]);
            if syntax == Syntax::MySql {
                let second_is = |of: &[&str]| words.get(1).is_some_and(|word| is_any(word, of));
                effects.commits_implicitly |= (starts(&COMMITS_ON_MYSQL)
                    && !second_is(&["temporary", "not"]))
                    || (starts(&["analyze"]) && second_is(&["table", "local"]))
                    || (starts(&["set"]) && has(&["autocommit", "password"]));
                // Such as CALL, EXECUTE and MariaDB's SET STATEMENT, which can run anything.
                let is_plain = starts(&READS) || starts(&WRITES) || starts(&PLAIN_ON_MYSQL);
                effects.needs_check |= !is_plain || starts(&["set"]);
            } else {
                effects.needs_check |= has(&["statement_timeout", "set_config"]);
            }
            effects.may_set_isolation |=
                starts(&["set"]) && has(&["isolation", "transaction_isolation"]);
        }
        // Where these end depends on the session's SQL mode, and what runs on the server's version.
        const UNCLEAR_ON_MYSQL: [&str; 4] = ["\\'", "\\\"", "/*!", "/*M!"];
        if syntax == Syntax::MySql && UNCLEAR_ON_MYSQL.iter().any(|it| sql.contains(it)) {
            return Self { is_batch: true, ..Self::UNSEEN };
        }
        effects
    }
}

/// The words, semicolons and opening parentheses that are outside quotes and comments.
struct Tokens<'a>(&'a str, Syntax);

impl<'a> Tokens<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.0.split_at(length.min(self.0.len()));
        self.0 = rest;
        taken
    }

    /// Skips `open` bytes, and then all up to and with `close`.
    fn skip_past(&mut self, open: usize, close: &str) {
        self.take(open);
        self.take(self.0.find(close).map_or(usize::MAX, |at| at + close.len()));
    }

    /// In `E'…'`, and in MySQL's strings, a backslash takes the meaning from the next character.
    fn skip_escaped_string(&mut self) {
        let (bytes, mut at) = (self.0.as_bytes(), 1);
        loop {
            at += match bytes.get(at..).unwrap_or_default() {
                [b'\\', ..] => 2,
                [first, second, ..] if [*first, *second] == [bytes[0]; 2] => 2,
                [first, ..] if *first == bytes[0] => break,
                [] => break,
                _ => 1,
            };
        }
        self.take(at + 1);
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let in_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | 0x80..);
        let is_mysql = self.1 == Syntax::MySql;
        loop {
            match self.0.as_bytes() {
                [] => return None,
                [b'#', ..] if is_mysql => self.skip_past(1, "\n"),
                [b'\'' | b'"', ..] if is_mysql => self.skip_escaped_string(),
                [b'-', b'-', b'!'..=0xff, ..] | [b'$', ..] if is_mysql => _ = self.take(1),
                [b';' | b'(', ..] => return Some(self.take(1)),
                [b'-', b'-', ..] => self.skip_past(2, "\n"),
                [b'/', b'*', ..] => self.skip_past(2, "*/"),
                [b'\'' | b'"' | b'`', ..] => self.skip_past(1, &self.0[..1]),
                [b'e' | b'E', b'\'', ..] => {
                    self.take(1);
                    self.skip_escaped_string();
                }
                [b'$', rest @ ..] => match rest.iter().take_while(|it| in_word(it)).count() {
                    tag if rest.get(tag) == Some(&b'$') => {
                        self.skip_past(tag + 2, &self.0[..tag + 2])
                    }
                    parameter => _ = self.take(parameter + 1),
                },
                bytes => match bytes.iter().take_while(|it| in_word(it)).count() {
                    0 => _ = self.take(1),
                    length => return Some(self.take(length)),
                },
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_statement_that_ends_the_transaction_is_taken_for_one() {
        for sql in [
            "commit",
            "/* a; b */ END",
            "SELECT 'é;'; -- it's\nROLLBACK AND CHAIN",
            "SELECT E'\\'', $1, $a$ ' $a$; ABORT",
            "CREATE TRIGGER t AFTER INSERT ON a BEGIN DELETE FROM b; END; END",
        ] {
            assert!(Effects::of(sql, Syntax::Standard).ends_transaction, "{sql}");
        }
        for sql in [
            "ROLLBACK TO SAVEPOINT a",
            "SELECT CASE WHEN \"commit\" THEN '; commit' END -- ; commit",
            "DO $$ BEGIN PERFORM 1; END $$",
            "SELECT E'''\\'; commit', E'\\",
            "CREATE TRIGGER t AFTER INSERT ON a BEGIN DELETE FROM b; END;",
        ] {
            assert!(!Effects::of(sql, Syntax::Standard).ends_transaction, "{sql}");
        }
    }

    #[test]
    fn on_mysql_only_what_commits_is_refused_and_what_could_is_checked() {
        let of = |sql| Effects::of(sql, Syntax::MySql);
        for sql in ["truncate a", "# it's\nDROP TABLE a", "SELECT 'a''', 1--1; BEGIN"] {
            assert!(of(sql).commits_implicitly, "{sql}");
        }
        for sql in [
            "SELECT \"; drop\", `a` -- ; drop",
            "UPDATE a SET b = '\\n' # ; drop",
            "REPLACE INTO a VALUES (1)",
        ] {
            assert!(!of(sql).commits_implicitly && !of(sql).needs_check, "{sql}");
        }
        for sql in [
            "CALL a()",
            "EXECUTE a",
            "CREATE TEMPORARY TABLE a (b int)",
            "SET DEFAULT ROLE NONE",
            "SET STATEMENT a = 1 FOR DROP TABLE a",
            "/*!40000 ALTER TABLE a */",
            "/*M! DROP TABLE a */",
            r"SELECT 'a\'; DROP TABLE a",
            r#"SELECT 1 AS "a\"; DROP TABLE a"#,
            r"SELECT 'C:\', 'a; drop it'",
        ] {
            assert!(!of(sql).commits_implicitly && of(sql).needs_check, "{sql}");
        }
    }
}
