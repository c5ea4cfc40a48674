//! Named policies from a file, in any format that serde reads.

mod fields;
mod steps;
mod value;

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::RwLock;
use serde::{Deserialize, Deserializer, de};
use staunch_core::events::{Event, Listeners};
use staunch_limit::LimitStore;

use self::value::Value;
use crate::{Policy, PolicyBuilder};

/// The settings of named policies, checked as they are deserialised: a map from each name to its
/// steps. It can be a whole file, or a field of your own configuration.
#[derive(Clone, Debug, Default)]
pub struct PolicyFile {
    policies: BTreeMap<String, PolicyBuilder>,
    store: LimitStore,
}

impl PolicyFile {
    /// Keeps the limits that say `shared = true` in this Redis. Pass a `&Redis`. [`Policies`]
    /// remembers it for the files that come later.
    #[must_use]
    pub fn shared_through(mut self, redis: impl Into<LimitStore>) -> Self {
        self.store = redis.into();
        self.policies.values_mut().for_each(|it| it.limits.share_through(&self.store));
        self
    }

    /// Gives this process a fixed share of each limit that says `shared = true`, and needs no Redis.
    /// That suits tests and simulations.
    #[must_use]
    pub fn divided_among(mut self, processes: u32) -> Self {
        self.policies.values_mut().for_each(|it| it.limits.divide_among(processes));
        self
    }
}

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
        Ok(PolicyFile { policies, store: LimitStore::default() })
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
/// use staunch::Policies;
/// # fn main() -> Result<(), staunch::BoxError> {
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
    store: LimitStore,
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
        let policies = Self { running: Arc::default(), listeners, store: file.store.clone() };
        policies.apply(file);
        policies
    }

    /// The policy of this name.
    ///
    /// # Errors
    /// The file has none, or the policy has a shared limit and the file was given no Redis.
    pub fn get(&self, name: &str) -> Result<Policy, UnknownPolicy> {
        let policy = {
            let running = self.running.read();
            running.get(name).cloned().ok_or_else(|| UnknownPolicy::new(name, running.keys()))?
        };
        UnknownPolicy::if_without_redis(&policy.settings())?;
        Ok(policy)
    }

    /// Every policy, in order of name.
    pub fn all(&self) -> Vec<Policy> {
        self.running.read().values().cloned().collect()
    }

    /// Gives running policies their new settings, as [`Policy::reconfigure`] does, and starts new
    /// ones. Call it from one task at a time.
    ///
    /// # Errors
    /// A running policy is missing from `file`, as it is when a file is read half written, or a
    /// shared limit has no Redis. Nothing has changed.
    pub fn update(&self, file: PolicyFile) -> Result<(), UnknownPolicy> {
        if let Some(gone) =
            self.running.read().keys().find(|name| !file.policies.contains_key(*name))
        {
            return Err(UnknownPolicy::new(gone, file.policies.keys()));
        }
        let file = file.shared_through(self.store.clone());
        file.policies.values().try_for_each(UnknownPolicy::if_without_redis)?;
        self.apply(file);
        Ok(())
    }

    fn apply(&self, file: PolicyFile) {
        for (name, mut settings) in file.policies {
            settings.listeners.extend(&self.listeners);
            let start = || Policy::start(settings.clone());
            let policy = self.running.write().entry(name).or_insert_with(start).clone();
            policy.take_checked(settings);
        }
    }
}

/// A policy that is needed is not in the file, or cannot run as the file has it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the policy {name:?} {problem}")]
pub struct UnknownPolicy {
    name: String,
    problem: String,
}

impl UnknownPolicy {
    fn new<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> Self {
        let known = Vec::from_iter(known);
        Self {
            name: name.into(),
            problem: format!("is needed, but the file has only {known:?}; add it"),
        }
    }

    fn if_without_redis(settings: &PolicyBuilder) -> Result<(), Self> {
        let problem = "has a shared limit, but no Redis; call `shared_through` on the file";
        match settings.limits.lacks_a_store() {
            true => Err(Self { name: settings.name.clone(), problem: problem.into() }),
            false => Ok(()),
        }
    }
}
