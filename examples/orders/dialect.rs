//! Here only because the examples run on three databases. With one, write its own SQL.

use sqlx::{AssertSqlSafe, Database};

/// `text` has its parameters in order, each once, and they are written `$1` to `$9`.
pub fn sql<DB: Database>(text: &str) -> AssertSqlSafe<String> {
    let mut text = text.to_owned();
    if DB::NAME == "MySQL" {
        text = (1..=9).fold(text, |text, number| text.replace(&format!("${number}"), "?"));
        text = text.replace("ON CONFLICT DO NOTHING", "ON DUPLICATE KEY UPDATE id = id");
    }
    AssertSqlSafe(text)
}
