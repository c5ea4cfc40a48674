//! `staunch migrate`.

use anyhow::Result;
use clap::{Args, ValueEnum};
use sqlx::{Executor, MySql, Postgres, Sqlite};
use staunch::{
    idempotency::{self, SqlStates},
    outbox, saga, sql,
};

use crate::{
    output::{self, Output},
    select::confirm,
    store::{Address, Database, on_pool},
};

#[derive(Args)]
pub struct Options {
    /// Only these tables.
    #[arg(default_values = ["idempotency", "states", "sagas", "barrier", "outbox", "commits"])]
    parts: Vec<Part>,
    /// Print the SQL for your own migration tool, and change nothing. With no store, it is for Postgres.
    #[arg(long)]
    print: bool,
    /// Go ahead without a question.
    #[arg(long, short)]
    yes: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    Idempotency,
    States,
    Sagas,
    Barrier,
    Outbox,
    /// Only MySQL needs this one.
    Commits,
}

impl Part {
    fn sql(self, address: Option<&Address>) -> Option<&'static str> {
        let [postgres, mysql, sqlite] = match self {
            Self::Idempotency => [
                idempotency::PostgresStore::MIGRATION,
                idempotency::MySqlStore::MIGRATION,
                idempotency::SqliteStore::MIGRATION,
            ],
            Self::States => [
                SqlStates::<Postgres>::MIGRATION,
                SqlStates::<MySql>::MIGRATION,
                SqlStates::<Sqlite>::MIGRATION,
            ],
            Self::Sagas => [
                saga::PostgresStore::MIGRATION,
                saga::MySqlStore::MIGRATION,
                saga::SqliteStore::MIGRATION,
            ],
            Self::Barrier => {
                [saga::barrier::MIGRATION, saga::barrier::MYSQL_MIGRATION, saga::barrier::MIGRATION]
            }
            Self::Outbox => {
                [outbox::POSTGRES_MIGRATION, outbox::MYSQL_MIGRATION, outbox::SQLITE_MIGRATION]
            }
            Self::Commits => {
                return matches!(address, Some(Address::MySql(_))).then_some(sql::MYSQL_MIGRATION);
            }
        };
        Some(match address {
            Some(Address::MySql(_)) => mysql,
            Some(Address::Sqlite(_)) => sqlite,
            _ => postgres,
        })
    }

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

pub async fn run(
    Options { parts, print, yes }: Options,
    address: Result<Address>,
    out: Output,
) -> Result<()> {
    let parts = Vec::from_iter(
        parts.into_iter().filter_map(|it| Some((it, it.sql(address.as_ref().ok())?))),
    );
    if print {
        return Ok(parts.iter().flat_map(|(_, sql)| sql.lines()).try_for_each(output::print)?);
    }
    let database = Database::open(address?).await?;
    let names = Vec::from_iter(parts.iter().map(|(part, _)| part.name()));
    output::complain(&format!("This creates or upgrades the tables of: {}.", names.join(", ")));
    confirm(yes)?;
    for (part, sql) in parts {
        match (part, &database) {
            // On Postgres, opening a part also notes its table's version.
            (Part::Idempotency, Database::Postgres(pool)) => {
                _ = idempotency::PostgresStore::new(pool.clone()).await?
            }
            (Part::States, Database::Postgres(pool)) => _ = SqlStates::new(pool.clone()).await?,
            (Part::Sagas, Database::Postgres(pool)) => {
                _ = saga::PostgresStore::new(pool.clone()).await?
            }
            (Part::Outbox, Database::Postgres(pool)) => {
                _ = outbox::Outbox::<(), _>::new("migrate", pool.clone()).await?
            }
            _ => on_pool!(&database, |pool| _ = pool.execute(sql).await?),
        }
    }
    let rows =
        names.into_iter().map(|name| vec![("part", name.into()), ("result", "up to date".into())]);
    Ok(out.table(&Vec::from_iter(rows))?)
}
