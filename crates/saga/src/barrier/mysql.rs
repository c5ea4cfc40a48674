//! The barrier's SQL on MySQL, which has no RETURNING. Two statements can share a request only as
//! text, so the steps are written in it, in hex.

use staunch_store::sqlstate::MYSQL_COMMIT;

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

/// Finds the next old steps. It commits because the pool may have `autocommit` off.
pub(super) fn find_old(after: &str, seconds: u64) -> String {
    format!(
        "SELECT step FROM staunch_saga_barrier \
         WHERE step > {} AND first_seen < utc_timestamp() - INTERVAL {seconds} SECOND \
         ORDER BY step LIMIT 5000; {MYSQL_COMMIT}",
        literal(after)
    )
}

/// Under REPEATABLE READ, the delete could lock the gaps in which new steps go.
pub(super) fn delete(steps: &[String]) -> String {
    let steps = Vec::from_iter(steps.iter().map(|step| literal(step))).join(",");
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
         DELETE FROM staunch_saga_barrier WHERE step IN ({steps}); {MYSQL_COMMIT}"
    )
}

fn literal(step: &str) -> String {
    format!("_ascii x'{}'", hex::encode(step))
}
