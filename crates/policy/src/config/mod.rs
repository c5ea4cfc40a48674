//! Named policies from a file, in any format that serde reads.

mod fields;
mod steps;
mod value;

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::RwLock;
use serde::{Deserialize, Deserializer, de};
use staunch_core::events::{Event, Listeners};

use self::value::Value;
use crate::{Policy, PolicyBuilder};

/// The settings of named policies, checked as they are deserialised: a map from each name to its
/// steps. It can be a whole file, or a field of your own configuration.
#[derive(Clone, Debug, Default)]
pub struct PolicyFile(BTreeMap<String, PolicyBuilder>);

impl<'de> Deserialize<'de> for PolicyFile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(FileVisitor)
    }
}

struct FileVisitor;

impl<'de> de::Visitor<'de> for FileVisitor {
    type Value = PolicyFile;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of policies by name")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<PolicyFile, A::Error> {
        let mut policies = BTreeMap::new();
        while let Some(name) = map.next_key::<String>()? {
            let settings = map.next_value_seed(Named(&name))?;
            if policies.insert(name.clone(), settings).is_some() {
                return Err(de::Error::custom(format!("{name:?} is defined twice; keep one")));
            }
        }
        Ok(PolicyFile(policies))
    }
}

/// Reads one policy. An error raised here gets that policy's place in the file from the format.
struct Named<'a>(&'a str);

impl<'de> de::DeserializeSeed<'de> for Named<'_> {
    type Value = PolicyBuilder;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<PolicyBuilder, D::Error> {
        let settings = steps::policy(self.0, Value::deserialize(deserializer)?);
        let settings =
            settings.map_err(|why| de::Error::custom(format!("in {:?}, {why}", self.0)))?;
        settings.check().map_err(de::Error::custom)?;
        Ok(settings)
    }
}

/// The running policies of a [`PolicyFile`]. Clones share them.
///
/// ```
/// # use staunch_policy::Policies;
/// # fn main() -> Result<(), staunch_core::BoxError> {
/// let policies = Policies::new(toml::from_str("payments = { timeout = '2s', retry = {} }")?);
/// let payments = policies.get("payments")?;
///
/// policies.update(toml::from_str("payments = { timeout = '5s', retry = {} }")?)?;
/// assert!(payments.to_string().contains("5s in all"));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Policies {
    running: Arc<RwLock<BTreeMap<String, Policy>>>,
    listeners: Listeners,
}

impl Policies {
    /// Starts every policy in `file`.
    pub fn new(file: PolicyFile) -> Self {
        Self::start(file, Listeners::default())
    }

    /// As [`new`](Self::new), and sends `listener` the events of every policy.
    pub fn with_listener(
        file: PolicyFile,
        listener: impl Fn(&Event) + Send + Sync + 'static,
    ) -> Self {
        let mut listeners = Listeners::default();
        listeners.add(listener);
        Self::start(file, listeners)
    }

    fn start(file: PolicyFile, listeners: Listeners) -> Self {
        let policies = Self { running: Arc::default(), listeners };
        policies.apply(file);
        policies
    }

    /// The policy of this name.
    ///
    /// # Errors
    /// The file has none.
    pub fn get(&self, name: &str) -> Result<Policy, UnknownPolicy> {
        let running = self.running.read();
        running.get(name).cloned().ok_or_else(|| UnknownPolicy::new(name, running.keys()))
    }

    /// Every policy, in order of name.
    pub fn all(&self) -> Vec<Policy> {
        self.running.read().values().cloned().collect()
    }

    /// Gives running policies their new settings, as [`Policy::reconfigure`] does, and starts new
    /// ones. Call it from one task at a time.
    ///
    /// # Errors
    /// A running policy is missing from `file`, as it is when a file is read half written. Nothing
    /// has changed.
    pub fn update(&self, file: PolicyFile) -> Result<(), UnknownPolicy> {
        if let Some(gone) = self.running.read().keys().find(|name| !file.0.contains_key(*name)) {
            return Err(UnknownPolicy::new(gone, file.0.keys()));
        }
        self.apply(file);
        Ok(())
    }

    fn apply(&self, file: PolicyFile) {
        for (name, mut settings) in file.0 {
            settings.listeners.extend(&self.listeners);
            let start = || Policy::start(settings.clone());
            let policy = self.running.write().entry(name).or_insert_with(start).clone();
            policy.take_checked(settings);
        }
    }
}

/// A policy that is needed is not in the file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the policy {name:?} is needed, but the file has only {known:?}; add it")]
pub struct UnknownPolicy {
    name: String,
    known: Vec<String>,
}

impl UnknownPolicy {
    fn new<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> Self {
        Self { name: name.into(), known: known.cloned().collect() }
    }
}
