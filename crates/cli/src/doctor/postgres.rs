//! What a Postgres could lose.

use anyhow::Result;
use sqlx::{PgPool, query_as};

use super::{Finding, risk, unfit};

pub(super) async fn examine(pool: &PgPool) -> Result<Vec<Finding>> {
    let facts = query_as(include_str!("postgres.sql")).persistent(false).fetch_one(pool).await?;
    let (
        is_standby,
        fsync_off,
        commits_unsynced,
        pages_partial,
        standbys_lag,
        no_vacuum,
        is_held_back,
        is_unlogged,
    ) = facts;
    let checks = [
        (
            is_standby,
            unfit(
                "it is a standby",
                "nothing, but it takes no writes",
                "use the primary's address",
            ),
        ),
        (
            fsync_off,
            unfit("`fsync` is off", "the whole database if its machine fails", "set `fsync = on`"),
        ),
        (
            commits_unsynced,
            unfit(
                "`synchronous_commit` is off",
                "the latest records in a crash, and work then runs twice",
                "set `synchronous_commit = on`",
            ),
        ),
        (
            is_unlogged,
            unfit(
                "one of staunch's tables is unlogged",
                "all of that table in a crash",
                "run `ALTER TABLE … SET LOGGED`",
            ),
        ),
        (
            pages_partial,
            risk(
                "`full_page_writes` is off",
                "pages in a power cut, on most file systems",
                "set `full_page_writes = on`",
            ),
        ),
        (
            standbys_lag,
            risk(
                "its standbys are asynchronous",
                "the latest records in a failover",
                "set `synchronous_standby_names`",
            ),
        ),
        (
            no_vacuum,
            risk(
                "`autovacuum` is off",
                "nothing, but the tables grow and slow down",
                "set `autovacuum = on`",
            ),
        ),
        (
            is_held_back,
            risk(
                "a transaction has been open for over 10 minutes",
                "nothing, but the tables grow and slow down",
                "find it in `pg_stat_activity`, and end it",
            ),
        ),
    ];
    Ok(checks
        .into_iter()
        .filter_map(|(applies, finding): (bool, _)| applies.then_some(finding))
        .collect())
}
