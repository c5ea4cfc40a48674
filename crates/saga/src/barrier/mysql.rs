//! The barrier's SQL on MySQL, which has no RETURNING. Two statements can share a request only as
//! text, so the steps are written in it, in hex.

pub(super) const NAME: &str = "MySQL";

/// As `enter.sql`.
pub(super) fn enter(step: &str, actions: i64, undos: i64) -> String {
    let step = literal(step);
    format!(
        "INSERT INTO staunch_saga_barrier VALUES ({step}, {actions}, {undos}, utc_timestamp()) \
         ON DUPLICATE KEY UPDATE actions = actions + {actions}, undos = undos + {undos}; \
         SELECT actions, undos FROM staunch_saga_barrier WHERE step = {step} FOR UPDATE"
    )
}

/// Takes what the others' purges take, and only finds the rows.
pub(super) const FIND_OLD: &str = "SELECT step FROM staunch_saga_barrier \
    WHERE step > ? AND first_seen < utc_timestamp() + INTERVAL substring_index(?, ' ', 1) SECOND \
    ORDER BY step LIMIT 5000";

/// Under REPEATABLE READ, the delete could lock the gaps in which new steps go.
pub(super) fn delete(steps: &[String]) -> String {
    let steps = Vec::from_iter(steps.iter().map(|step| literal(step))).join(",");
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
         DELETE FROM staunch_saga_barrier WHERE step IN ({steps})"
    )
}

fn literal(step: &str) -> String {
    format!("_ascii x'{}'", hex::encode(step))
}
