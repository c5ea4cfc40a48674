//! `staunch doctor`: what a server could lose, and the fix.

use anyhow::Result;
use serde::Serialize;
use sqlx::{PgPool, query_as};
use staunch::redis::{ErrorKind, Redis, driver};

use crate::{
    Exit,
    output::{self, Output},
    store::{self, Address},
};

#[derive(Serialize)]
struct Finding {
    /// Whether it breaks a guarantee in ordinary use. If not, it is a risk to weigh.
    unfit: bool,
    found: String,
    could_lose: &'static str,
    fix: &'static str,
}

fn risk(found: impl Into<String>, could_lose: &'static str, fix: &'static str) -> Finding {
    Finding { unfit: false, found: found.into(), could_lose, fix }
}

fn unfit(found: impl Into<String>, could_lose: &'static str, fix: &'static str) -> Finding {
    Finding { unfit: true, ..risk(found, could_lose, fix) }
}

pub async fn run(address: Address, out: Output) -> Result<()> {
    let findings = match address {
        Address::Redis(url) => of_redis(&store::redis(&url).await?).await?,
        Address::Postgres(url) => of_postgres(&store::postgres(&url).await?).await?,
        Address::Sqlite(_) => {
            return Err(Exit::Usage("this checks a Redis or a Postgres".into()).into());
        }
    };
    let is_fit = findings.iter().all(|it| !it.unfit);
    if out.json {
        out.one(&vec![("fit", is_fit.into()), ("findings", serde_json::to_value(findings)?)])?;
    } else {
        for Finding { unfit, found, could_lose, fix } in findings {
            let lines = [
                format!("{}: {found}", if unfit { "Unfit" } else { "Risk" }),
                format!("  It could lose {could_lose}."),
                format!("  Fix: {fix}."),
            ];
            lines.iter().try_for_each(|line| output::print(line))?;
        }
        is_fit.then(|| output::print("The server is fit.")).transpose()?;
    }
    if is_fit { Ok(()) } else { Err(Exit::Found("The server is not fit.".into()).into()) }
}

async fn of_redis(redis: &Redis) -> Result<Vec<Finding>> {
    let reports = match reports(redis, driver::cmd("INFO")).await {
        Err(error) if error.kind() == ErrorKind::Forbidden => {
            anyhow::bail!("this user may not run INFO; use one who may")
        }
        reports => reports?,
    };
    let mut findings = Vec::new();
    for (node, report) in reports {
        let field = |name: &str| {
            report.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or("")
        };
        let number = |name| field(name).parse::<u64>().unwrap_or(0);
        let (most, policy) = (number("maxmemory"), field("maxmemory_policy"));
        let checks = [
            (
                field("role") != "master",
                unfit(
                    format!("{node} is a replica"),
                    "nothing, but it takes no writes",
                    "use the primary's address",
                ),
            ),
            (
                most > 0 && policy != "noeviction",
                unfit(
                    format!("{node} evicts keys ({policy})"),
                    "any record or lock when its memory is full, and work then runs twice",
                    "set `maxmemory-policy noeviction`",
                ),
            ),
            (
                number("aof_enabled") == 0,
                unfit(
                    format!("{node} has no append-only file"),
                    "every record in a restart, and work then runs twice",
                    "set `appendonly yes`",
                ),
            ),
            (
                most > 0 && number("used_memory") > most / 10 * 8,
                risk(
                    format!("{node} has used over 80% of its memory"),
                    "nothing, but new keys are refused when it is full",
                    "raise `maxmemory`, or shorten the window",
                ),
            ),
            (
                number("connected_slaves") > 0,
                risk(
                    format!("{node} has replicas, which lag"),
                    "the latest records in a failover",
                    "call `wait_for_replicas(1)` on the store",
                ),
            ),
        ];
        findings
            .extend(checks.into_iter().filter_map(|(applies, finding)| applies.then_some(finding)));
    }
    // Managed servers often refuse CONFIG.
    let syncs = redis
        .command::<(String, String)>(driver::cmd("CONFIG").arg("GET").arg("appendfsync"))
        .await;
    let found = match syncs {
        Ok((_, when)) if when == "always" => return Ok(findings),
        Ok((_, when)) => format!("`appendfsync` is {when}"),
        Err(_) => "`appendfsync` cannot be read".into(),
    };
    findings.push(risk(
        found,
        "the last second or more of records if its machine fails",
        "set `appendfsync always`",
    ));
    Ok(findings)
}

/// A Cluster answers with a map, by the address of each primary.
async fn reports(
    redis: &Redis,
    command: driver::Cmd,
) -> Result<Vec<(String, String)>, staunch::redis::Error> {
    match redis.is_cluster() {
        true => redis.command(&command).await,
        false => Ok(vec![("Redis".into(), redis.command(&command).await?)]),
    }
}

async fn of_postgres(pool: &PgPool) -> Result<Vec<Finding>> {
    let facts = query_as(include_str!("doctor.sql")).persistent(false).fetch_one(pool).await?;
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
