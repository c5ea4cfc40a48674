//! Reading a policy file, and `staunch check`.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use staunch::{Policies, PolicyFile};

use crate::{
    Exit,
    output::{self, Output},
};

pub fn read(path: &Path, field: Option<&str>) -> Result<PolicyFile> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let is_json = path.extension().is_some_and(|it| it == "json");
    let file = parse(text.trim_start_matches('\u{feff}'), is_json, field);
    Ok(file.map_err(|error| Exit::Found(format!("{}: {error}", path.display())))?)
}

fn parse(text: &str, is_json: bool, field: Option<&str>) -> Result<PolicyFile> {
    let Some(field) = field else {
        return Ok(if is_json { serde_json::from_str(text)? } else { toml::from_str(text)? });
    };
    let whole: serde_json::Value =
        if is_json { serde_json::from_str(text)? } else { toml::from_str(text)? };
    Ok(PolicyFile::deserialize(
        whole.get(field).with_context(|| format!("it has no field {field:?}"))?,
    )?)
}

pub fn check(path: &Path, field: Option<&str>, out: Output) -> Result<()> {
    let policies = Policies::new(read(path, field)?).all();
    anyhow::ensure!(!policies.is_empty(), Exit::Found("the file has no policy".into()));
    if out.json {
        let rows = policies
            .iter()
            .map(|it| vec![("name", it.name().into()), ("explanation", it.to_string().into())]);
        return Ok(out.table(&Vec::from_iter(rows))?);
    }
    let text = Vec::from_iter(policies.iter().map(ToString::to_string)).join("\n\n");
    Ok(text.lines().try_for_each(output::print)?)
}
