//! What a SQL server's error codes mean.

/// COMMIT on MySQL, where `completion_type` could make a plain one begin again or disconnect.
pub const MYSQL_COMMIT: &str = "COMMIT AND NO CHAIN NO RELEASE";
/// As [`MYSQL_COMMIT`], for ROLLBACK.
pub const MYSQL_ROLLBACK: &str = "ROLLBACK AND NO CHAIN NO RELEASE";

/// Whether the server answered with this SQLSTATE.
pub fn has_code(error: &sqlx::Error, sqlstate: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == sqlstate)
}

/// The error's number, if it is MySQL's or MariaDB's.
pub fn mysql_number(_error: &sqlx::Error) -> Option<u16> {
    cfg_select! {
        feature = "mysql" => {
            let error = _error.as_database_error()?.try_downcast_ref();
            error.map(sqlx::mysql::MySqlDatabaseError::number)
        }
        _ => None,
    }
}

/// Whether a write was refused because the transaction, or the whole server, is read-only.
pub fn is_read_only(error: &sqlx::Error) -> bool {
    match mysql_number(error) {
        // Other options of the server refuse statements under this number too.
        Some(1290) => ["read-only", "read_only"].iter().any(|it| error.to_string().contains(it)),
        Some(1836) => true,
        _ => has_code(error, "25006"),
    }
}
