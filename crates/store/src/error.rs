//! The one error of every store.

use std::{error::Error as StdError, sync::Arc};

use staunch_core::{BoxError, Class, Classify};

/// Why a store did not answer.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// It has no room for a new record. It keeps those that it has.
    #[error("the store is full, and takes no new keys until records expire")]
    Full,
    /// It took longer than the time limit.
    #[error("the store did not answer in time")]
    TimedOut,
    /// The record is damaged, or was written in a later format. It is left as it is.
    #[error("the store holds a record that this release cannot read")]
    Unreadable,
    /// The step was never sent, or the server refused it outright.
    #[error(transparent)]
    NotSent(Arc<dyn StdError + Send + Sync>),
    /// Its client's own error.
    #[error(transparent)]
    Backend(Arc<dyn StdError + Send + Sync>),
}

impl StoreError {
    /// Wraps a client's error. One that already is a `StoreError` stays as it is.
    pub fn backend(error: impl Into<BoxError>) -> Self {
        error.into().downcast().map_or_else(|other| Self::Backend(other.into()), |own| *own)
    }

    /// Wraps an error after which the step is known not to have taken effect.
    pub fn not_sent(error: impl Into<BoxError>) -> Self {
        Self::NotSent(error.into().into())
    }

    /// Whether the step may have taken effect all the same.
    pub fn may_have_applied(&self) -> bool {
        matches!(self, Self::TimedOut | Self::Backend(_))
    }

    /// The client's own error, if it is an `E`, such as `sqlx::Error` or `staunch::redis::Error`.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        let (Self::NotSent(cause) | Self::Backend(cause)) = self else { return None };
        cause.downcast_ref()
    }
}

impl Classify for StoreError {
    fn class(&self) -> Class {
        match self {
            Self::Full | Self::NotSent(_) => Class::Transient,
            Self::TimedOut | Self::Backend(_) => Class::Uncertain,
            Self::Unreadable => Class::Broken,
        }
    }
}

#[cfg(feature = "sql")]
impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        Self::backend(error)
    }
}

#[cfg(feature = "http")]
impl From<StoreError> for staunch_core::problem::Problem {
    fn from(error: StoreError) -> Self {
        Self::of(&error)
    }
}

#[cfg(feature = "tonic")]
staunch_core::status_from_problem!(StoreError);
