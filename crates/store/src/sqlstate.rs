//! What a SQL server's error codes mean.

/// Whether the server answered with this SQLSTATE.
pub fn has_code(error: &sqlx::Error, sqlstate: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == sqlstate)
}

/// Whether a write was refused because the transaction, or the whole server, is read-only.
pub fn is_read_only(error: &sqlx::Error) -> bool {
    has_code(error, "25006")
}
