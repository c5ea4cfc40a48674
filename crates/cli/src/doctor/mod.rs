//! `staunch doctor`: what a server could lose, and the fix.

mod mysql;
mod postgres;
mod redis;

use anyhow::Result;
use serde::Serialize;

use crate::{
    Exit,
    output::{self, Output},
    store::{self, Address, Database},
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
        Address::Redis(url) => redis::examine(&store::redis(&url).await?).await?,
        address => match Database::open(address).await? {
            Database::Postgres(pool) => postgres::examine(&pool).await?,
            Database::MySql(pool) => mysql::examine(&pool).await?,
            Database::Sqlite(_) => {
                return Err(Exit::Usage("this checks a server, and SQLite is a file".into()).into());
            }
        },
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
