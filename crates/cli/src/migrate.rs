//! `staunch migrate`.

use anyhow::Result;
use clap::{Args, ValueEnum};
use sqlx::Executor;
use staunch::{idempotency, outbox, saga};

use crate::{
    Exit,
    output::{self, Output},
    select::confirm,
    store::{self, Address},
};

#[derive(Args)]
pub struct Options {
    /// Only these tables.
    #[arg(default_values = ["idempotency", "sagas", "barrier", "outbox"])]
    parts: Vec<Part>,
    /// Print the SQL for your own migration tool, and change nothing.
    #[arg(long)]
    print: bool,
    /// Go ahead without a question.
    #[arg(long, short)]
    yes: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    Idempotency,
    Sagas,
    Barrier,
    Outbox,
}

impl Part {
    fn sql(self) -> &'static str {
        match self {
            Self::Idempotency => idempotency::PostgresStore::MIGRATION,
            Self::Sagas => saga::PostgresStore::MIGRATION,
            Self::Barrier => saga::barrier::MIGRATION,
            Self::Outbox => outbox::POSTGRES_MIGRATION,
        }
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
    if print {
        return Ok(parts.iter().flat_map(|part| part.sql().lines()).try_for_each(output::print)?);
    }
    let Address::Postgres(url) = address? else {
        return Err(Exit::Usage("only Postgres needs this".into()).into());
    };
    let (pool, names) =
        (store::postgres(&url).await?, Vec::from_iter(parts.iter().map(|it| it.name())));
    output::complain(&format!("This creates or upgrades the tables of: {}.", names.join(", ")));
    confirm(yes)?;
    for part in parts {
        match part {
            Part::Idempotency => _ = idempotency::PostgresStore::new(pool.clone()).await?,
            Part::Sagas => _ = saga::PostgresStore::new(pool.clone()).await?,
            Part::Barrier => _ = pool.execute(part.sql()).await?,
            Part::Outbox => _ = outbox::Outbox::<(), _>::new("migrate", pool.clone()).await?,
        }
    }
    let rows =
        names.into_iter().map(|name| vec![("part", name.into()), ("result", "up to date".into())]);
    Ok(out.table(&Vec::from_iter(rows))?)
}
