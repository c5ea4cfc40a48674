//! Tables for people and JSON for scripts. No stored text can drive the terminal, and no password
//! is shown.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use serde_json::Value;

/// The widest cell of a table. `show` and `--json` give the whole text.
const WIDEST: usize = 60;

/// Named values, in the order in which they are shown.
pub type Row = Vec<(&'static str, Value)>;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn table(self, rows: &[Row]) -> io::Result<()> {
        match self.json {
            true => print(&Value::from_iter(rows.iter().map(object)).to_string()),
            false if rows.is_empty() => print("None."),
            false => table(rows).iter().try_for_each(|line| print(line)),
        }
    }

    pub fn one(self, row: &Row) -> io::Result<()> {
        if self.json {
            return print(&object(row).to_string());
        }
        let width = row.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        row.iter().try_for_each(|(name, value)| {
            print(&format!("{:width$}  {}", heading(name), cell(name, value)))
        })
    }
}

/// An age, for a field whose name ends in `_seconds`.
pub fn seconds(time: Duration) -> Value {
    time.as_secs().into()
}

pub fn print(line: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{}", harmless(line)) {
        // As when it is piped to `head`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// For what is not the result: errors, questions and warnings.
pub fn complain(text: &str) {
    without_passwords(text).lines().for_each(|line| eprintln!("{}", harmless(line)));
}

/// Says how far a scan has got, to a person who is watching. An empty text clears the line.
pub fn progress(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}

pub fn table(rows: &[Row]) -> Vec<String> {
    let headings = rows
        .iter()
        .take(1)
        .map(|row| Vec::from_iter(row.iter().map(|(name, _)| heading(name).to_uppercase())));
    let cells = rows.iter().map(|row| {
        Vec::from_iter(row.iter().map(|(name, value)| shorten(harmless(&cell(name, value)))))
    });
    let lines = Vec::from_iter(headings.chain(cells));
    let width =
        |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..lines.first().map_or(0, Vec::len)).map(width));
    let line = |cells: &Vec<String>| {
        String::from_iter(cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")))
    };
    lines.iter().map(|cells| line(cells).trim_end().into()).collect()
}

fn object(row: &Row) -> Value {
    Value::from_iter(row.iter().cloned())
}

fn heading(name: &str) -> String {
    name.trim_end_matches("_seconds").replace('_', " ")
}

fn cell(name: &str, value: &Value) -> String {
    match (value, value.as_u64().filter(|_| name.ends_with("_seconds"))) {
        (_, Some(seconds)) => {
            let time = humantime::format_duration(Duration::from_secs(seconds)).to_string();
            Vec::from_iter(time.split(' ').take(2)).join(" ")
        }
        (Value::Null, _) => "-".into(),
        (Value::String(text), _) => text.clone(),
        (other, _) => other.to_string(),
    }
}

fn shorten(text: String) -> String {
    if text.chars().count() <= WIDEST {
        text
    } else {
        text.chars().take(WIDEST - 1).chain(['…']).collect()
    }
}

/// Escapes what a terminal would obey, or would reorder text for, in a way that JSON reads back.
fn harmless(text: &str) -> String {
    let reorders = |it| matches!(it, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let escape = |it: char| match it.is_control() || reorders(it) {
        true => format!("\\u{:04x}", it as u32),
        false => it.into(),
    };
    text.chars().map(escape).collect()
}

/// An error can quote an argument, so all that follows a URL's scheme is left out.
fn without_passwords(text: &str) -> String {
    let line = |line: &str| match line.split_once("://") {
        Some((before, after)) if after.contains('@') || after.contains("password") => {
            format!("{before}://…")
        }
        _ => line.into(),
    };
    Vec::from_iter(text.lines().map(line)).join("\n")
}
