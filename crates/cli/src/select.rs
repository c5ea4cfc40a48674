//! Choosing doubts, sagas or messages, and changing them once a person has agreed.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};

use crate::{
    Exit,
    output::{self, Output, Row},
};

#[derive(Args, Default)]
pub struct Filter {
    /// Only these, by the IDs in the log.
    ids: Vec<String>,
    /// Only those of the part with this name.
    #[arg(long)]
    name: Option<String>,
    /// Only those older than this, such as 10m or 2days.
    #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
    older_than: Option<Duration>,
    /// Only those whose cause holds this text.
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    cause: Option<String>,
    /// At most this many [default: 10000].
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
}

#[derive(Args)]
pub struct Change {
    #[command(flatten)]
    pub filter: Filter,
    /// Every one, with no filter.
    #[arg(long)]
    all: bool,
    /// Show what would be changed, and change nothing.
    #[arg(long)]
    dry_run: bool,
    /// Go ahead without a question.
    #[arg(long, short)]
    yes: bool,
}

/// A doubt, a saga or a message.
pub struct Item<T> {
    pub id: String,
    pub name: String,
    pub age: Duration,
    pub cause: String,
    /// What else a list shows of it.
    pub more: Row,
    pub inner: T,
}

impl<T> Item<T> {
    pub fn row(&self) -> Row {
        let first = [
            ("id", self.id.clone().into()),
            ("name", self.name.clone().into()),
            ("age_seconds", output::seconds(self.age)),
        ];
        first
            .into_iter()
            .chain(self.more.clone())
            .chain([("cause", self.cause.clone().into())])
            .collect()
    }
}

/// What a scan has chosen so far.
pub struct Selection<'a, T> {
    filter: &'a Filter,
    items: BTreeMap<(String, String), Item<T>>,
    seen: usize,
}

impl Filter {
    pub fn id(id: String) -> Self {
        Self { ids: vec![id], ..Self::default() }
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.name.as_deref().is_none_or(|wanted| wanted == name)
    }

    pub fn select<T>(&self) -> Selection<'_, T> {
        Selection { filter: self, items: BTreeMap::new(), seen: 0 }
    }

    fn limit(&self) -> usize {
        self.limit.unwrap_or(10_000)
    }

    fn matches<T>(&self, item: &Item<T>) -> bool {
        (self.ids.is_empty() || self.ids.contains(&item.id))
            && self.has_name(&item.name)
            && self.older_than.is_none_or(|least| item.age >= least)
            && self.cause.as_ref().is_none_or(|text| item.cause.contains(text))
    }
}

impl<T> Selection<'_, T> {
    /// Takes one page of a scan, which may repeat an item.
    pub fn offer(&mut self, page: impl IntoIterator<Item = Item<T>>) {
        for item in page {
            self.seen += 1;
            if self.wants_more() && self.filter.matches(&item) {
                self.items.insert((item.name.clone(), item.id.clone()), item);
            }
        }
        output::progress(&format!("Read {}, of which {} match…", self.seen, self.items.len()));
    }

    pub fn wants_more(&self) -> bool {
        self.items.len() <= self.filter.limit()
    }

    /// The oldest come first. It is an error if one that was named is missing.
    pub fn finish(self) -> Result<Vec<Item<T>>> {
        output::progress("");
        if !self.wants_more() {
            output::complain(&format!("There are more than {}; see --limit.", self.filter.limit()));
        }
        let mut items = Vec::from_iter(self.items.into_values());
        items.sort_by_key(|item| std::cmp::Reverse(item.age));
        items.truncate(self.filter.limit());
        match self.filter.ids.iter().find(|id| items.iter().all(|item| item.id != **id)) {
            Some(id) => {
                Err(Exit::Found(format!("nothing with the ID {id} is waiting for a person")).into())
            }
            None => Ok(items),
        }
    }
}

impl Change {
    /// Fails unless it says which ones it is about.
    pub fn filter(&self) -> Result<&Filter> {
        let Filter { ids, name, older_than, cause, .. } = &self.filter;
        match self.all
            || !ids.is_empty()
            || name.is_some()
            || older_than.is_some()
            || cause.is_some()
        {
            true => Ok(&self.filter),
            false => {
                Err(Exit::Usage("say which: give IDs, a filter such as --name, or --all".into())
                    .into())
            }
        }
    }

    /// Shows `items` and the `effect` on them, asks, and then calls `change` for each. That says
    /// `false` if the item has changed since it was listed.
    pub async fn apply<T>(
        &self,
        items: &[Item<T>],
        effect: &str,
        out: Output,
        change: impl AsyncFn(&Item<T>) -> Result<bool>,
    ) -> Result<()> {
        let mut rows = Vec::from_iter(items.iter().map(Item::row));
        if self.dry_run || items.is_empty() {
            output::complain(&format!("This would change {}: {effect}.", items.len()));
            return Ok(out.table(&rows)?);
        }
        output::table(&rows).iter().for_each(|line| output::complain(line));
        output::complain(&format!("This changes {}: {effect}.", items.len()));
        confirm(self.yes)?;

        let (mut stale, mut failure) = (0, None);
        for (done, (item, row)) in items.iter().zip(&mut rows).enumerate() {
            output::progress(&format!("Changed {done} of {}…", items.len()));
            let result = match failure {
                Some(_) => "not tried",
                None => match change(item).await {
                    Ok(true) => "changed",
                    Ok(false) => {
                        stale += 1;
                        "left alone: it changed meanwhile"
                    }
                    Err(error) => {
                        failure = Some(error.context(format!("stopped at {}", item.id)));
                        "failed"
                    }
                },
            };
            row.truncate(2);
            row.push(("result", result.into()));
        }
        output::progress("");
        out.table(&rows)?;
        let stale =
            (stale > 0).then(|| Exit::Found(format!("{stale} had changed meanwhile")).into());
        failure.or(stale).map_or(Ok(()), Err)
    }
}

/// Reads a time that must be longer than zero.
pub fn some_time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text)?;
    anyhow::ensure!(!time.is_zero(), "it must be longer than zero");
    Ok(time)
}

pub fn confirm(yes: bool) -> Result<()> {
    let mut answer = String::new();
    if !yes && io::stdin().is_terminal() {
        eprint!("Go ahead? [y/N] ");
        io::stdin().read_line(&mut answer)?;
    }
    let agrees = yes || ["y", "yes"].contains(&&*answer.trim().to_lowercase());
    if agrees { Ok(()) } else { Err(Exit::NotConfirmed.into()) }
}
