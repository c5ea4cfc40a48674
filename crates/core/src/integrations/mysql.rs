//! What the errors of MySQL and MariaDB mean. Most share the SQLSTATE `HY000`, so numbers decide.

use sqlx::mysql::MySqlDatabaseError;

use crate::{Class, Failure};

pub(super) fn failure(error: &MySqlDatabaseError) -> Failure {
    let class = match error.number() {
        // A changed row, a lock's timeout, a deadlock, a lost vote in a cluster, and NOWAIT.
        1020 | 1205 | 1213 | 3101 | 3572 => Class::Conflict,
        // Refused at the door: too many connections, or a node that is not ready.
        1040 | 1047 | 1203 | 1226 => Class::Transient,
        // The server stopped the statement and took it back.
        1317 | 1969 | 3024 => return Failure::from(Class::Uncertain).in_doubt(false),
        // The session ended, or a commit failed part way.
        1053 | 1180 | 1598 | 1927 | 4031 => Class::Uncertain,
        // The disk, the memory or the engine failed.
        1021 | 1026 | 1030 | 1037 | 1041 | 1114 => Class::Broken,
        _ if error.code().is_some_and(|code| code.starts_with("08")) => Class::Uncertain,
        _ => Class::Permanent,
    };
    class.into()
}
