//! What a MySQL or a MariaDB could lose.

use std::collections::HashMap;

use anyhow::Result;
use sqlx::{Executor, MySqlPool, Row};

use super::{Finding, risk, unfit};

const OTHER_ENGINES: &str = "SELECT 1 FROM information_schema.tables \
    WHERE table_schema = database() AND engine <> 'InnoDB'";

pub(super) async fn examine(pool: &MySqlPool) -> Result<Vec<Finding>> {
    let mut settings = HashMap::<String, String>::new();
    for row in pool.fetch_all("SHOW GLOBAL VARIABLES").await? {
        settings.insert(row.try_get_unchecked(0)?, row.try_get_unchecked(1).unwrap_or_default());
    }
    let is = |name: &str, value: &str| settings.get(name).is_some_and(|it| it == value);
    let has_log = is("log_bin", "ON");
    let waits_for_replica = ["rpl_semi_sync_master_enabled", "rpl_semi_sync_source_enabled"]
        .iter()
        .any(|it| is(it, "ON"));
    let checks = [
        (
            !is("read_only", "OFF"),
            unfit(
                "it is read-only",
                "nothing, but it takes no writes",
                "use the primary's address",
            ),
        ),
        (
            is("innodb_flush_log_at_trx_commit", "0") || is("innodb_flush_log_at_trx_commit", "2"),
            unfit(
                "commits are not flushed to disk",
                "the latest records in a crash, and work then runs twice",
                "set `innodb_flush_log_at_trx_commit = 1`",
            ),
        ),
        (
            has_log && is("binlog_format", "STATEMENT"),
            unfit(
                "its binary log holds statements",
                "nothing, but it refuses writes under READ COMMITTED, which staunch uses",
                "set `binlog_format = ROW`",
            ),
        ),
        (
            !pool.fetch_all(OTHER_ENGINES).await?.is_empty(),
            risk(
                "a table in this database is not on InnoDB",
                "a rollback of that table, so a retried transaction writes it twice",
                "run `ALTER TABLE … ENGINE = InnoDB`",
            ),
        ),
        (
            has_log && !is("sync_binlog", "1"),
            risk(
                "`sync_binlog` is not 1",
                "the latest records, on its replicas, if its machine fails",
                "set `sync_binlog = 1`",
            ),
        ),
        (
            has_log && !waits_for_replica,
            risk(
                "any replicas that it has are asynchronous",
                "the latest records in a failover",
                "turn on semisynchronous replication",
            ),
        ),
    ];
    Ok(checks.into_iter().filter_map(|(applies, finding)| applies.then_some(finding)).collect())
}
