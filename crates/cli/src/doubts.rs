//! `staunch doubts`.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use clap::Subcommand;
use serde_json::Value;
use staunch::{
    http::StoredResponse,
    idempotency::{
        Doubt, Error, Idempotency, Key, PostgresStore, Recovery, RedisStore, SqlStore, Store,
        codec::Serde,
    },
};

use crate::{
    Exit,
    json::{self, Stored},
    output::{self, Output},
    select::{Change, Filter, Item, confirm},
    store::{self, Address, Database},
};

#[derive(Subcommand)]
pub enum Verb {
    /// List them, oldest first.
    List(Filter),
    /// Show all that is known of one.
    Show { id: String },
    /// Say that the work took effect, and give its result. Duplicates then get that.
    Settle {
        #[command(flatten)]
        change: Change,
        /// The result, as JSON of the work's own type.
        #[arg(long, value_parser = json::parse, value_name = "JSON")]
        result: Value,
        /// For a record of the HTTP layer: the response's status. The result is then its body.
        #[arg(long)]
        status: Option<http::StatusCode>,
        /// How long the result is kept. It must be at least the service's own window.
        #[arg(long, value_parser = crate::select::some_time, default_value = "30days")]
        keep_for: Duration,
    },
    /// Say that the work did not take effect and no longer can. Its key may then run again.
    Retry(Change),
    /// Put a record that is done back in doubt, as after settling it with a wrong result.
    Reopen {
        /// The name of the Idempotency.
        name: String,
        /// The ID of a key that was made once per ID.
        key: String,
        /// Its scope, if it has one.
        #[arg(long)]
        scope: Option<String>,
        /// Go ahead without a question.
        #[arg(long, short)]
        yes: bool,
    },
}

pub async fn run(verb: Verb, address: Address, out: Output) -> Result<()> {
    let store: Arc<dyn Store> = match address {
        Address::Redis(url) => Arc::new(RedisStore::allow_forgetful(store::redis(&url).await?)),
        address => match Database::with("staunch_idempotency", address).await? {
            Database::Postgres(pool) => Arc::new(PostgresStore::new(pool).await?),
            Database::MySql(pool) => Arc::new(SqlStore::new(pool).await?),
            Database::Sqlite(pool) => Arc::new(SqlStore::new(pool).await?),
        },
    };
    let records = |name: &str| Idempotency::new(name, store.clone());
    match verb {
        Verb::List(filter) => {
            Ok(out.table(&Vec::from_iter(find(&store, &filter).await?.iter().map(Item::row)))?)
        }
        Verb::Show { id } => {
            find(&store, &Filter::id(id)).await?.iter().try_for_each(|item| show(item, out))
        }
        Verb::Settle { change, result, status, keep_for } => {
            let items = find(&store, change.filter()?).await?;
            let effect = format!("its duplicates get {result}");
            let settle = async |Item { name, inner: doubt, .. }: &Item<Doubt>| {
                let records = records(name).window(keep_for);
                was_changed(match status {
                    None => records.resolve(doubt, Recovery::Found(result.clone())).await,
                    Some(status) => {
                        records.resolve(doubt, Recovery::Found(response(status, &result)?)).await
                    }
                })
            };
            change.apply(&items, &effect, out, settle).await
        }
        Verb::Retry(change) => {
            let items = find(&store, change.filter()?).await?;
            let free = async |item: &Item<Doubt>| {
                was_changed(
                    records(&item.name).resolve::<()>(&item.inner, Recovery::NeverHappened).await,
                )
            };
            change
                .apply(
                    &items,
                    "its work can run again, and repeat any effect that it had",
                    out,
                    free,
                )
                .await
        }
        Verb::Reopen { name, key, scope, yes } => {
            output::complain(&format!(
                "This drops the stored result of {key:?}, and leaves it in doubt."
            ));
            confirm(yes)?;
            let key =
                scope.into_iter().fold(Key::once_per_id(&key, &())?, |key, scope| key.scope(scope));
            let doubt = records(&name).reopen(&key).await?;
            show(&item(doubt.ok_or(Exit::Found("there is no such record".into()))?), out)
        }
    }
}

async fn find(store: &Arc<dyn Store>, filter: &Filter) -> Result<Vec<Item<Doubt>>> {
    let (mut selection, mut cursor) = (filter.select(), None);
    loop {
        let page = Idempotency::all_in_doubt(store.clone(), cursor.as_deref(), 1000).await?;
        selection.offer(page.items.into_iter().map(item));
        cursor = page.next.filter(|_| selection.wants_more());
        if cursor.is_none() {
            return selection.finish();
        }
    }
}

fn item(doubt: Doubt) -> Item<Doubt> {
    let (key, cause) = (doubt.key(), doubt.cause());
    Item {
        id: doubt.log_id(),
        name: doubt.name(),
        age: doubt.age(),
        cause: doubt.failure().map_or_else(|| cause.to_string(), |kind| format!("{cause}: {kind}")),
        more: vec![("scope", key.scoped_to().into()), ("key", key.id().into())],
        inner: doubt,
    }
}

fn show(item: &Item<Doubt>, out: Output) -> Result<()> {
    let (mut row, doubt) = (item.row(), &item.inner);
    row.extend([
        ("downstream_key", doubt.downstream_key().into()),
        ("policies_saw_no_effect", doubt.saw_no_effect().into()),
        ("note", doubt.note().into()),
        ("reply", Stored::or_null(doubt.reply().and_then(|it| Serde::decode_slice(it).ok()))),
    ]);
    Ok(out.one(&row)?)
}

fn response(status: http::StatusCode, body: &Value) -> Result<StoredResponse> {
    let response =
        http::Response::builder().status(status).header("content-type", "application/json");
    Ok(response.body(body.to_string())?.into())
}

fn was_changed(outcome: Result<(), Error>) -> Result<bool> {
    match outcome {
        Err(Error::NotInDoubt) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}
