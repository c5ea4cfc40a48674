//! The fields of each step. They have the names of the builders' methods.

use std::time::Duration;

use staunch_breaker::Breaker;
use staunch_core::Class;
use staunch_limit::{Adaptive, Bulkhead, LimitStore, RateLimit};
use staunch_retry::{Backoff, Budget, Hedge, Jitter, Retry, Rule};

use super::{
    fields::{Field, Problem},
    value::Value,
};
use crate::PolicyBuilder;

/// Reads a table into a builder. Each `name: read` gives that field to the method of the same
/// name. The fields in brackets are for the block that makes the builder.
macro_rules! read {
    ($field:expr, |$table:ident [$($own:ident),*]| $start:block $($name:ident: $read:expr),* $(,)?) => {{
        let $table = $field.table(&[$(stringify!($own),)* $(stringify!($name)),*])?;
        let builder = $start;
        $(let builder = $table.set(builder, stringify!($name), $read, |it, value| it.$name(value))?;)*
        Ok(builder)
    }};
}

pub(super) fn policy(name: &str, value: Value) -> Result<PolicyBuilder, Problem> {
    read!(Field::root(value), |table [standard, retry, hedge, breaker, bulkhead, adaptive, rate_limit]| {
        let mut it = table.switch(PolicyBuilder::new(name), "standard", PolicyBuilder::standard)?;
        step(&mut it.plan.retry, table.get("retry"), retry)?;
        step(&mut it.plan.hedge, table.get("hedge"), hedge)?;
        step(&mut it.breaker, table.get("breaker"), breaker)?;
        step(&mut it.limits.bulkhead, table.get("bulkhead"), bulkhead)?;
        step(&mut it.limits.adaptive, table.get("adaptive"), adaptive)?;
        step(&mut it.limits.rate_limit, table.get("rate_limit"), rate_limit)?;
        it
    }
        timeout: Field::duration,
        attempt_timeout: Field::duration,
    )
}

/// Sets a step if the file names it. `false` turns it off.
fn step<T>(
    slot: &mut Option<T>,
    field: Option<Field>,
    read: fn(Field) -> Result<T, Problem>,
) -> Result<(), Problem> {
    match field {
        Some(Field { value: Value::Flag(false), .. }) => *slot = None,
        Some(field) => *slot = Some(read(field)?),
        None => {}
    }
    Ok(())
}

fn retry(field: Field) -> Result<Retry, Problem> {
    read!(field, |table [budget]| {
        let mut chosen = Some(Budget::new());
        step(&mut chosen, table.get("budget"), budget)?;
        chosen.map_or(Retry::new().without_budget(), |budget| Retry::new().budget(budget))
    }
        max_attempts: Field::count,
        backoff: |field| backoff(field, Backoff::default()),
        max_retry_after: Field::duration,
        on_transient: |field| rule(field, Class::Transient),
        on_uncertain: |field| rule(field, Class::Uncertain),
        on_overloaded: |field| rule(field, Class::Overloaded { retry_after: None }),
        on_throttled: |field| rule(field, Class::Throttled { retry_after: None }),
        on_conflict: |field| rule(field, Class::Conflict),
    )
}

fn rule(field: Field, class: Class) -> Result<Rule, Problem> {
    read!(field, |_table []| { Rule::new() }
        max_attempts: Field::count,
        backoff: |field| backoff(field, Retry::new().backoff_for(class)),
    )
}

fn budget(field: Field) -> Result<Budget, Problem> {
    read!(field, |_table []| { Budget::new() }
        reserve: Field::count,
        per_success: |field| field.number(),
        decay: Field::duration,
        trickle: |field| field.number(),
        max_wait: Field::duration,
    )
}

/// A table that gives no delays of its own changes `default`.
fn backoff(field: Field, default: Backoff) -> Result<Backoff, Problem> {
    type Shape = fn(Duration) -> Backoff;
    const SHAPES: [(&str, Shape); 4] = [
        ("exponential", Backoff::exponential),
        ("linear", Backoff::linear),
        ("constant", Backoff::constant),
        ("fibonacci", Backoff::fibonacci),
    ];
    const JITTERS: [(&str, Jitter); 6] = [
        ("none", Jitter::None),
        ("full", Jitter::Full),
        ("equal", Jitter::Equal),
        ("decorrelated", Jitter::Decorrelated),
        ("proportional", Jitter::Proportional),
        ("upward", Jitter::Upward),
    ];
    read!(field, |table [kind, first, delays]| {
        table.either("delays", "kind")?;
        table.either("delays", "first")?;
        match (table.get("delays"), table.get("kind"), table.get("first")) {
            (None, None, None) => default,
            (None, kind, first) => {
                let shape = kind.map_or(Ok(SHAPES[0].1), |kind| kind.one_of(&SHAPES))?;
                let usual = default.jitter(Jitter::None).delays().next().unwrap_or_default();
                shape(first.map_or(Ok(usual), Field::duration)?)
            }
            (Some(delays), ..) => {
                let delays = delays.list()?.into_iter().map(Field::duration);
                Backoff::from_delays(delays.collect::<Result<Vec<_>, _>>()?)
            }
        }
    }
        max: Field::duration,
        factor: |field| field.number(),
        jitter: |field| field.one_of(&JITTERS),
    )
}

fn hedge(field: Field) -> Result<Hedge, Problem> {
    match field.table(&["after"])?.get("after") {
        Some(Field { value: Value::Text(text), .. }) if text.trim() == "p95" => Ok(Hedge::at_p95()),
        Some(after) => after.duration().map(Hedge::after).map_err(|why| why + r#", or "p95""#),
        None => Ok(Hedge::at_p95()),
    }
}

fn breaker(field: Field) -> Result<Breaker, Problem> {
    type Force = fn(Breaker) -> Breaker;
    const FORCED: [(&str, Force); 2] =
        [("open", Breaker::forced_open), ("disabled", Breaker::disabled)];
    let slow_calls = |field: Field| {
        let table = field.table(&["slower_than", "rate"])?;
        Ok((table.require("slower_than")?.duration()?, table.require("rate")?.share()?))
    };
    read!(field, |table [slow_calls, observe_only, force]| {
        table.either("window", "count_window")?;
        let it = table.set(Breaker::new(), "slow_calls", slow_calls, |it, slow| it.slow_calls(slow.0, slow.1))?;
        let it = table.set(it, "force", |field| field.one_of(&FORCED), |it, force| force(it))?;
        table.switch(it, "observe_only", Breaker::observe_only)?
    }
        failure_rate: Field::share,
        window: Field::duration,
        count_window: Field::count,
        min_calls: Field::count,
        consecutive_failures: Field::count,
        min_span: Field::duration,
        open_for: Field::duration,
        max_open_for: Field::duration,
        probes: Field::count,
    )
}

fn bulkhead(field: Field) -> Result<Bulkhead, Problem> {
    read!(field, |table [limit, shared]| {
        let it = Bulkhead::new(table.require("limit")?.count()?);
        table.switch(it, "shared", |it| it.shared(LimitStore::default()))?
    }
        processes: Field::count,
        queue: Field::count,
        max_wait: Field::duration,
    )
}

fn adaptive(field: Field) -> Result<Adaptive, Problem> {
    read!(field, |_table []| { Adaptive::new() } min: Field::count, initial: Field::count, max: Field::count)
}

fn rate_limit(field: Field) -> Result<RateLimit, Problem> {
    read!(field, |table [calls, per, strict, shared]| {
        let it = RateLimit::new(table.require("calls")?.count()?, table.require("per")?.duration()?);
        let it = table.switch(it, "strict", RateLimit::strict)?;
        table.switch(it, "shared", |it| it.shared(LimitStore::default()))?
    }
        processes: Field::count,
        burst: Field::count,
        max_wait: Field::duration,
    )
}
