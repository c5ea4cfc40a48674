//! Taking typed fields out of a table, with errors that name the field and the fix.

use std::time::Duration;

use super::value::Value;

/// What is wrong, as it reads after "in POLICY, ".
pub(super) type Problem = String;

/// Names that other libraries use, and what to write instead.
const ELSEWHERE: [(&str, &str); 6] = [
    ("max_retries", "write `max_attempts`, which counts the first attempt too, so add 1"),
    ("retries", "write `retry.max_attempts`, which counts the first attempt too, so add 1"),
    ("attempts", "write `retry.max_attempts`"),
    ("circuit_breaker", "write `breaker`"),
    ("multiplier", "write `factor`"),
    ("total_timeout", "write `timeout`"),
];

/// A value, and its path from the policy.
pub(super) struct Field {
    path: String,
    pub value: Value,
}

impl Field {
    pub(super) fn root(value: Value) -> Self {
        Self { path: String::new(), value }
    }

    pub(super) fn wrong<T>(&self, fix: &str) -> Result<T, Problem> {
        match &*self.path {
            "" => Err(format!("the policy is {}, but {fix}", self.value)),
            path => Err(format!("`{path}` is {}, but {fix}", self.value)),
        }
    }

    pub(super) fn duration(self) -> Result<Duration, Problem> {
        const WITH_UNIT: &str =
            r#"it must be a time with a unit, such as "250ms", "1.5s" or "2 min""#;
        let Value::Text(text) = &self.value else { return self.wrong(WITH_UNIT) };
        match humantime::parse_duration(text.trim()) {
            // `M` is months, and would otherwise pass for minutes.
            Ok(_) if text.contains('M') => self.wrong(r#"units are lower case: "ms" or "min""#),
            Ok(duration) => Ok(duration),
            Err(_) => self.wrong(WITH_UNIT),
        }
    }

    /// Text is accepted, because some sources, such as the environment, have nothing else.
    pub(super) fn number(&self) -> Result<f64, Problem> {
        match &self.value {
            Value::Number(number) => Ok(*number),
            Value::Text(text) => text.trim().parse().or_else(|_| self.wrong("it must be a number")),
            _ => self.wrong("it must be a number"),
        }
    }

    pub(super) fn count(self) -> Result<u32, Problem> {
        match self.number() {
            Ok(number) if f64::from(number as u32) == number => Ok(number as u32),
            _ => self.wrong("it must be a whole number, from 0 to 4294967295"),
        }
    }

    /// A fraction, or a percentage as text.
    pub(super) fn share(self) -> Result<f64, Problem> {
        let share = match &self.value {
            Value::Text(text) if let Some(percent) = text.trim().strip_suffix('%') => {
                percent.trim().parse().ok().map(|percent: f64| percent / 100.0)
            }
            _ => self.number().ok(),
        };
        share.map_or_else(|| self.wrong(r#"it must be a share, such as 0.5 or "50%""#), Ok)
    }

    pub(super) fn flag(self) -> Result<bool, Problem> {
        match self.value {
            Value::Flag(flag) => Ok(flag),
            _ => self.wrong("it must be true or false, without quotes"),
        }
    }

    pub(super) fn one_of<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, Problem> {
        if let Value::Text(text) = &self.value
            && let Some((_, choice)) =
                choices.iter().find(|it| it.0.eq_ignore_ascii_case(text.trim()))
        {
            return Ok(*choice);
        }
        let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
        self.wrong(&format!("it must be one of {}", names.join(", ")))
    }

    pub(super) fn list(self) -> Result<Vec<Field>, Problem> {
        let Value::List(values) = self.value else { return self.wrong("it must be a list") };
        Ok(values.into_iter().map(|value| Self { path: self.path.clone(), value }).collect())
    }

    /// Checks that this is a table with only the `known` fields. `true` or nothing is an empty one.
    pub(super) fn table(self, known: &[&str]) -> Result<Table, Problem> {
        let names = || known.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
        let fields = match self.value {
            Value::Table(fields) => fields,
            Value::Nothing | Value::Flag(true) if !self.path.is_empty() => Vec::new(),
            _ => return self.wrong(&format!("it must be a table with any of {}", names())),
        };
        let table = Table { path: self.path, fields };
        for (index, (name, _)) in table.fields.iter().enumerate() {
            let path = table.path_of(name).escape_debug().to_string();
            if !known.contains(&&**name) {
                return Err(match ELSEWHERE.iter().find(|(theirs, _)| theirs == name) {
                    Some((_, fix)) => format!("`{path}` is not a setting; {fix}"),
                    None => format!("`{path}` is not a setting; there are {}", names()),
                });
            }
            if table.fields[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(format!("`{path}` is given twice; keep one"));
            }
        }
        Ok(table)
    }
}

pub(super) struct Table {
    path: String,
    fields: Vec<(String, Value)>,
}

impl Table {
    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    pub(super) fn get(&self, name: &str) -> Option<Field> {
        let (_, value) = self.fields.iter().find(|(field, _)| field == name)?;
        Some(Field { path: self.path_of(name), value: value.clone() })
    }

    pub(super) fn require(&self, name: &str) -> Result<Field, Problem> {
        self.get(name).ok_or_else(|| format!("`{}` is missing; add it", self.path_of(name)))
    }

    /// Refuses a table that has both fields.
    pub(super) fn either(&self, one: &str, other: &str) -> Result<(), Problem> {
        match (self.get(one), self.get(other)) {
            (Some(one), Some(_)) => one.wrong(&format!("`{other}` is set too; keep one")),
            _ => Ok(()),
        }
    }

    /// Calls a builder's method if the field `name` is `true`.
    pub(super) fn switch<B>(
        &self,
        builder: B,
        name: &str,
        method: impl FnOnce(B) -> B,
    ) -> Result<B, Problem> {
        self.set(builder, name, Field::flag, |it, on| if on { method(it) } else { it })
    }

    /// Gives the field `name`, if it is there, to a builder's `setter`.
    pub(super) fn set<B, T>(
        &self,
        builder: B,
        name: &str,
        read: impl FnOnce(Field) -> Result<T, Problem>,
        setter: impl FnOnce(B, T) -> B,
    ) -> Result<B, Problem> {
        match self.get(name) {
            Some(field) => Ok(setter(builder, read(field)?)),
            None => Ok(builder),
        }
    }
}
