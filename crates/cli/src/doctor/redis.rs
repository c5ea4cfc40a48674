//! What a Redis could lose.

use anyhow::Result;
use staunch::redis::{ErrorKind, Redis, driver};

use super::{Finding, risk, unfit};

pub(super) async fn examine(redis: &Redis) -> Result<Vec<Finding>> {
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
                most > 0 && number("used_memory") >= most,
                unfit(
                    format!("{node} has used all its memory"),
                    "nothing, but it refuses new keys",
                    "raise `maxmemory`, or shorten the window",
                ),
            ),
            (
                (most / 10 * 8..most).contains(&number("used_memory")),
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
