//! `staunch outbox`.

use anyhow::Result;
use clap::Subcommand;
use sqlx::Pool;
use staunch::outbox::{Backend, Outbox, Parked, Pile};

use crate::{
    Exit,
    json::Stored,
    output::{self, Output},
    select::{Change, Filter, Item},
    store::{Address, Database, on_pool},
};

const NAMES: &str = "SELECT DISTINCT outbox FROM staunch_outbox ORDER BY outbox";

#[derive(Subcommand)]
pub enum Verb {
    /// Count each outbox's messages, parked or not.
    Count,
    /// List the parked ones, oldest first.
    List(Filter),
    /// Show one, with its message.
    Show { id: String },
    /// Have them delivered afresh, with the same keys.
    Retry {
        #[command(flatten)]
        change: Change,
        /// Also those that may have been delivered. Find out first that they were not.
        #[arg(long)]
        in_doubt: bool,
    },
    /// Delete them. Those behind them on their order keys go on.
    Drop(Change),
}

/// A parked message's outbox, as an index, and its row.
type Found = (usize, i64);

pub async fn run(verb: Verb, address: Address, out: Output) -> Result<()> {
    let database = Database::with("staunch_outbox", address).await?;
    let names = database.names(NAMES).await?;
    on_pool!(database, |pool| run_on(verb, names, pool, out).await)
}

async fn run_on<DB: Backend>(
    verb: Verb,
    names: Vec<String>,
    pool: Pool<DB>,
    out: Output,
) -> Result<()> {
    let mut outboxes = Vec::new();
    for name in names {
        outboxes.push((Outbox::<Stored, DB>::new(&name, pool.clone()).await?, name));
    }
    let both = [Pile::NoEffect, Pile::InDoubt];
    let find = async |filter, piles| find(&outboxes, filter, piles, |_| Vec::new()).await;
    match &verb {
        Verb::Count => {
            let mut rows = Vec::new();
            for (outbox, name) in &outboxes {
                let counts = outbox.count().await?;
                rows.push(vec![
                    ("name", name.clone().into()),
                    ("waiting", counts.waiting.into()),
                    ("oldest_waiting_seconds", output::seconds(counts.oldest_waiting)),
                    ("no_effect", counts.no_effect.into()),
                    ("in_doubt", counts.in_doubt.into()),
                ]);
            }
            Ok(out.table(&rows)?)
        }
        Verb::List(filter) => {
            Ok(out.table(&Vec::from_iter(find(filter, &both).await?.iter().map(Item::row)))?)
        }
        Verb::Show { id } => {
            let details = |it: Parked<Stored>| {
                vec![("key", it.key.into()), ("message", Stored::or_null(it.message))]
            };
            let items = self::find(&outboxes, &Filter::id(id.clone()), &both, details).await?;
            Ok(items.iter().try_for_each(|item| out.one(&item.row()))?)
        }
        Verb::Retry { change, in_doubt } => {
            let (piles, effect) = match in_doubt {
                true => (&both[..], "it is delivered again, even if it may have been delivered"),
                false => (&both[..1], "it is delivered again"),
            };
            let items = find(change.filter()?, piles).await;
            if items.is_err() && find(change.filter()?, &both).await.is_ok() {
                let why = "a message in doubt is retried only with --in-doubt";
                return Err(Exit::Found(why.into()).into());
            }
            let items = items?;
            change
                .apply(&items, effect, out, async |it| {
                    Ok(outboxes[it.inner.0].0.replay(it.inner.1).await?)
                })
                .await
        }
        Verb::Drop(change) => {
            let items = find(change.filter()?, &both).await?;
            change
                .apply(&items, "it is deleted for good", out, async |it| {
                    Ok(outboxes[it.inner.0].0.discard(it.inner.1).await?)
                })
                .await
        }
    }
}

async fn find<DB: Backend>(
    outboxes: &[(Outbox<Stored, DB>, String)],
    filter: &Filter,
    piles: &[Pile],
    details: fn(Parked<Stored>) -> output::Row,
) -> Result<Vec<Item<Found>>> {
    let mut selection = filter.select();
    for (index, (outbox, name)) in
        outboxes.iter().enumerate().filter(|(_, it)| filter.has_name(&it.1))
    {
        for &pile in piles {
            let item = |message: Parked<Stored>| {
                let more = vec![
                    ("in_doubt", (pile == Pile::InDoubt).into()),
                    ("attempts", message.attempts.into()),
                    ("order_key", message.order_key.clone().into()),
                ];
                Item {
                    id: message.id.to_string(),
                    name: name.clone(),
                    age: message.enqueued_at.elapsed().unwrap_or_default(),
                    cause: message.cause.clone(),
                    inner: (index, message.id),
                    more: [more, details(message)].concat(),
                }
            };
            let mut after = Some(0);
            while after.is_some() && selection.wants_more() {
                let page = outbox.parked(pile, after, 100).await?;
                after = page.last().map(|last| last.id);
                selection.offer(page.into_iter().map(item));
            }
        }
    }
    selection.finish()
}
