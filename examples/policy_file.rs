//! Reads named policies from a TOML file, explains them, and changes one while it runs.
//!
//! `cargo run --example policy_file -- FILE` checks and explains your own file.

use anyhow::Context;
use staunch::{Policies, PolicyFile};

const SAMPLE: &str = include_str!("policies.toml");

fn main() -> anyhow::Result<()> {
    let path = std::env::args().nth(1);
    let text = match &path {
        Some(path) => {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?
        }
        None => SAMPLE.to_owned(),
    };
    let policies = Policies::new(toml::from_str(&text)?);
    anyhow::ensure!(!policies.all().is_empty(), "the file has no policy");
    for policy in policies.all() {
        println!("{policy}\n");
    }
    if path.is_some() {
        return Ok(());
    }

    // A handle that is already in use follows the file.
    let search = policies.get("search")?;
    policies.update(toml::from_str(&text.replace("1.5s", "800ms"))?)?;
    println!("After an edit:\n{search}\n");

    if let Err(error) = toml::from_str::<PolicyFile>(&text.replace("max_attempts", "max_retries")) {
        println!("A bad edit never reaches it:\n{error}");
    }
    Ok(())
}
