//! `staunch sagas`.

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use serde_json::Value;
use staunch::saga::{Error, Operator, Parked, PostgresStore, SqlStore, store::Store};

use crate::{
    json::{self, Stored},
    output::Output,
    select::{Change, Filter, Item},
    store::{Address, Database},
};

#[derive(Subcommand)]
pub enum Verb {
    /// List them, oldest first.
    List(Filter),
    /// Show one, with its input and its outputs so far.
    Show { id: String },
    /// Have the service try the parked step afresh.
    Retry(Change),
    /// Take the parked step, or its undo, as done, and have the service go on.
    Skip {
        #[command(flatten)]
        change: Change,
        /// The step's output, as JSON of its own type. An undo has none.
        #[arg(long, value_parser = json::parse, value_name = "JSON", default_value = "null")]
        output: Value,
    },
    /// End the saga where it stands, neither done nor undone.
    Drop {
        #[command(flatten)]
        change: Change,
        /// How long its ID stays taken. It must be at least the saga's own window.
        #[arg(long, value_parser = crate::select::some_time, default_value = "30days")]
        keep_for: Duration,
    },
}

pub async fn run(verb: Verb, address: Address, out: Output) -> Result<()> {
    let database = Database::with("staunch_sagas", address).await?;
    let log: Box<dyn Store> = match &database {
        Database::Postgres(pool) => Box::new(PostgresStore::new(pool.clone()).await?),
        Database::MySql(pool) => Box::new(SqlStore::new(pool.clone()).await?),
        Database::Sqlite(pool) => Box::new(SqlStore::new(pool.clone()).await?),
    };
    let log = &*log;
    match verb {
        Verb::List(filter) => Ok(
            out.table(&Vec::from_iter(find(&database, log, &filter).await?.iter().map(Item::row)))?
        ),
        Verb::Show { id } => {
            for item in find(&database, log, &Filter::id(id)).await? {
                let (input, outputs) = Operator::new(&item.name, log).values(&item.inner).await?;
                let outputs = outputs.into_iter().map(Stored::or_null).collect();
                let more = vec![
                    ("failures", item.inner.failures.into()),
                    ("input", Stored::or_null(input)),
                    ("outputs", outputs),
                ];
                out.one(&[item.row(), more].concat())?;
            }
            Ok(())
        }
        Verb::Retry(change) => {
            let retry = async |it: &Item<Parked>| {
                was_changed(Operator::new(&it.name, log).retry(&it.inner).await)
            };
            let effect = "its step runs again, even one that may have taken effect";
            change.apply(&find(&database, log, change.filter()?).await?, effect, out, retry).await
        }
        Verb::Skip { change, output } => {
            let skip = async |it: &Item<Parked>| {
                was_changed(Operator::new(&it.name, log).skip(&it.inner, &output).await)
            };
            change
                .apply(
                    &find(&database, log, change.filter()?).await?,
                    "its step counts as done, and never runs",
                    out,
                    skip,
                )
                .await
        }
        Verb::Drop { change, keep_for } => {
            let abandon = async |it: &Item<Parked>| {
                was_changed(Operator::new(&it.name, log).abandon(&it.inner, keep_for).await)
            };
            change
                .apply(
                    &find(&database, log, change.filter()?).await?,
                    "nothing more of it is done or undone",
                    out,
                    abandon,
                )
                .await
        }
    }
}

async fn find(database: &Database, log: &dyn Store, filter: &Filter) -> Result<Vec<Item<Parked>>> {
    let names =
        database.names("SELECT DISTINCT saga FROM staunch_sagas WHERE status = 'parked'").await?;
    let mut selection = filter.select();
    for name in names.iter().filter(|name| filter.has_name(name)) {
        let (operator, mut after) = (Operator::new(name, log), Some(String::new()));
        while after.is_some() && selection.wants_more() {
            let page = operator.parked(after.as_deref(), 100).await?;
            after = page.last().map(|last| last.id.clone());
            selection
                .offer(page.into_iter().map(|saga| item(name, operator.log_id(&saga.id), saga)));
        }
    }
    selection.finish()
}

fn item(name: &str, id: String, saga: Parked) -> Item<Parked> {
    let undo = if saga.is_undoing { "undo " } else { "" };
    let step = saga.step.as_ref().map(|step| format!("{undo}{step}"));
    Item {
        id,
        name: name.into(),
        age: saga.since.and_then(|since| since.elapsed().ok()).unwrap_or_default(),
        cause: saga
            .cause
            .iter()
            .fold(saga.reason.to_string(), |reason, cause| format!("{reason}: {cause}")),
        more: vec![("saga", saga.id.clone().into()), ("step", step.into())],
        inner: saga,
    }
}

fn was_changed(outcome: Result<(), Error>) -> Result<bool> {
    match outcome {
        Err(Error::NotParked) => Ok(false),
        Err(Error::Parked { reason, .. }) => {
            anyhow::bail!("{reason}, so it can only be retried by its own version, or dropped")
        }
        other => Ok(other.map(|()| true)?),
    }
}
