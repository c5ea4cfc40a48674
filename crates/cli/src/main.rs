//! The command `staunch`. It talks to the stores, so it works while the service is down.

mod chart;
mod doctor;
mod doubts;
mod json;
mod migrate;
mod outbox;
mod output;
mod policies;
mod sagas;
mod select;
mod simulate;
mod store;

use std::{path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};

use crate::{output::Output, store::Address};

const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  it failed, as when the store cannot be reached
  2  the command is wrong
  3  a check found a problem, or something that was named is not there
  4  a change was not confirmed";

/// See and settle what staunch has left for a person, and check stores and policies.
#[derive(Parser)]
#[command(name = "staunch", version, after_help = EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The store's URL. Its password can be in STAUNCH_PASSWORD.
    #[arg(long, global = true, env = "STAUNCH_STORE", hide_env_values = true, value_name = "URL")]
    store: Option<String>,
    /// Print JSON, for scripts.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Idempotency records whose work may or may not have taken effect.
    #[command(subcommand)]
    Doubts(doubts::Verb),
    /// Sagas that are parked.
    #[command(subcommand)]
    Sagas(sagas::Verb),
    /// Messages that are parked.
    #[command(subcommand)]
    Outbox(outbox::Verb),
    /// Say whether a Redis, a Postgres or a MySQL is fit to keep staunch's records.
    Doctor {
        /// In place of --store.
        url: Option<String>,
    },
    /// Create staunch's tables, or bring them up to date.
    Migrate(migrate::Options),
    /// Check a policy file, and explain its policies.
    Check {
        /// TOML, or JSON if its name ends in .json.
        file: PathBuf,
        /// The field that holds the policies, if they are not the whole file.
        #[arg(long)]
        field: Option<String>,
    },
    /// Run one of a file's policies through an outage, in virtual time.
    Simulate(simulate::Options),
}

/// A failure with an exit code of its own.
#[derive(Debug, thiserror::Error)]
enum Exit {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Found(String),
    #[error("nothing was changed; to go ahead without a question, add --yes")]
    NotConfirmed,
}

fn main() -> ExitCode {
    let outcome = match Arguments::try_parse() {
        Ok(arguments) => run(arguments),
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => Err(Exit::Usage(error.render().to_string()).into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    output::complain(&format!("{error:#}"));
    ExitCode::from(match error.downcast_ref() {
        None => 1,
        Some(Exit::Usage(_)) => 2,
        Some(Exit::Found(_)) => 3,
        Some(Exit::NotConfirmed) => 4,
    })
}

fn run(Arguments { command, store, json }: Arguments) -> anyhow::Result<()> {
    let (out, address) = (Output { json }, || Address::new(store.as_deref()));
    match command {
        Command::Doubts(verb) => block_on(doubts::run(verb, address()?, out)),
        Command::Sagas(verb) => block_on(sagas::run(verb, address()?, out)),
        Command::Outbox(verb) => block_on(outbox::run(verb, address()?, out)),
        Command::Doctor { url } => {
            block_on(doctor::run(Address::new(url.as_deref().or(store.as_deref()))?, out))
        }
        Command::Migrate(options) => block_on(migrate::run(options, address(), out)),
        Command::Check { file, field } => policies::check(&file, field.as_deref(), out),
        Command::Simulate(options) => simulate::run(options, out),
    }
}

/// The simulator makes a runtime of its own, so `main` has none.
fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
