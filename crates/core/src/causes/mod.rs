//! Classing an error by the causes in its chain.

mod known;

use std::{any::Any, error::Error as StdError, io, sync::Arc};

pub use known::{KnownCause, NotAnError, Probe, inventory};

use crate::{BoxError, Boxed, Class, Classifier, Classify, Failure, Kind, Stop};

type Cause<'a> = &'a (dyn StdError + 'static);

/// A chain can lead back to itself.
const LONGEST_CHAIN: usize = 100;

/// What staunch's own errors say of doubt. They are generic, so only their words can be looked for.
pub(crate) const IN_DOUBT: &str = "may have taken effect";
/// What reqwest says. Its type is unseen without its feature, or inside a `transparent` error.
const OF_REQWEST: &str = "error sending request";

/// Classes any standard error by the first cause in its chain that staunch knows:
/// `policy.classify(ByCauses).call(…)`. `anyhow::Error` and boxed errors are classed so by default.
///
/// It knows `io::Error`, tokio's `Elapsed`, your errors that derive `Classify`, and under their features the errors of reqwest, hyper,
/// tonic, sqlx and redis. An error with no such cause may have taken effect, so it is retried only
/// if the call is idempotent. It may also be a plain refusal, so the breaker does not count it.
#[derive(Clone, Copy, Debug, Default)]
pub struct ByCauses;

impl<T, E: StdError + 'static> Classifier<T, E> for ByCauses {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        result.as_ref().err().map(|error| failure(error))
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        kind(result.as_ref().err()?)
    }
}

/// As [`ByCauses`], for a report that holds an error and is not one, such as eyre's or miette's.
#[derive(Clone, Copy, Debug, Default)]
pub struct ByReport;

impl<T, E: AsRef<dyn StdError + Send + Sync>> Classifier<T, E> for ByReport {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        result.as_ref().err().map(|report| failure(report.as_ref()))
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        kind(result.as_ref().err()?.as_ref())
    }
}

/// What `error` means, as [`ByCauses`] sees it.
pub fn failure(error: Cause<'_>) -> Failure {
    let Some((depth, known)) =
        causes(error).enumerate().find_map(|(at, it)| Some((at, known(it)?)))
    else {
        return Failure::from(Class::Uncertain).local();
    };
    let wrappers = causes(error).take(depth).map(ToString::to_string);
    wrappers.fold(known.failure().of_one_step(), |failure, text| match text {
        _ if text.contains(IN_DOUBT) => failure.in_doubt(true),
        _ if text.contains(OF_REQWEST) => failure.maybe_redirected(),
        _ => failure,
    })
}

/// The name of `error` in events, as [`ByCauses`] sees it.
pub fn kind(error: Cause<'_>) -> Option<Kind> {
    causes(error).find_map(known)?.kind()
}

/// An error and its causes, including those that a wrapper holds and does not list.
pub fn causes(error: Cause<'_>) -> impl Iterator<Item = Cause<'_>> {
    std::iter::successors(Some(error), |&error| {
        if let Some(io) = error.downcast_ref::<io::Error>() {
            io.get_ref().map(|inner| inner as _)
        } else if let Some(shared) = error.downcast_ref::<Arc<dyn StdError + Send + Sync>>() {
            Some(&**shared as _)
        } else if let Some(Boxed(inner)) = error.downcast_ref() {
            Some(&**inner as _)
        } else {
            error.source()
        }
    })
    .take(LONGEST_CHAIN)
}

pub(crate) fn io_causes(error: Cause<'_>) -> impl Iterator<Item = &io::Error> {
    causes(error).filter_map(|cause| cause.downcast_ref())
}

/// The kind of the deepest I/O error in the chain.
pub fn io_kind(error: Cause<'_>) -> Option<Kind> {
    io_causes(error).last().and_then(Classify::kind)
}

/// Gives `$value` as the first of the types that staunch knows, and that it is.
macro_rules! as_known {
    ($value:expr) => {
        as_known!($value;
            io::Error, Stop, tokio::time::error::Elapsed,
            #[cfg(feature = "http-client")] hyper::Error,
            #[cfg(feature = "http-client")] hyper_util::client::legacy::Error,
            #[cfg(feature = "redis")] redis::RedisError,
            #[cfg(feature = "reqwest")] reqwest::Error,
            #[cfg(feature = "reqwest")] reqwest_middleware::Error,
            #[cfg(feature = "reqwest")] crate::integrations::client::reqwest::RequestError,
            #[cfg(feature = "sqlx")] sqlx::Error,
            #[cfg(feature = "testing")] crate::testing::Fault,
            #[cfg(feature = "tonic")] tonic::ConnectError,
            #[cfg(feature = "tonic")] tonic::Status
        )
    };
    ($value:expr; $($(#[$feature:meta])? $type:path),*) => {$(
        $(#[$feature])?
        if let Some(known) = $value.downcast_ref::<$type>() {
            return Some(known);
        }
    )*};
}

fn known(cause: Cause<'_>) -> Option<&dyn Classify> {
    // Libraries put all sorts of errors in an `io::Error` whose kind says nothing.
    if cause.downcast_ref::<io::Error>().is_some_and(|io| io.class() == Class::Broken) {
        return None;
    }
    as_known!(cause);
    inventory::iter::<KnownCause>().find_map(|KnownCause(find)| find(cause))
}

/// `error` as a cause, if it is anyhow's, a boxed one, or of a type that staunch knows. This is for
/// a wrapper that cannot ask for a standard error.
pub fn as_cause(error: &dyn Any) -> Option<Cause<'_>> {
    #[cfg(feature = "anyhow")]
    if let Some(error) = error.downcast_ref::<anyhow::Error>() {
        return Some(error.as_ref());
    }
    as_known!(error);
    error.downcast_ref::<BoxError>().map(|error| &**error as _)
}

macro_rules! boxed_errors {
    ($($error:ty),*) => {$(
        /// By the causes in its chain. See [`ByCauses`].
        impl Classify for Box<$error> {
            fn class(&self) -> Class {
                self.failure().class
            }

            fn failure(&self) -> Failure {
                failure(&**self)
            }

            fn kind(&self) -> Option<Kind> {
                kind(&**self)
            }
        }
    )*};
}

boxed_errors!(dyn StdError, dyn StdError + Send, dyn StdError + Send + Sync);
