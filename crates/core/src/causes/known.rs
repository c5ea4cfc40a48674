//! The user's own errors as causes. Rust cannot ask a `dyn Error` whether it has a class, so each
//! type that has one is put on a list when the program is linked.

use std::{error::Error as StdError, marker::PhantomData};

pub use inventory;

use super::Cause;
use crate::Classify;

/// Lets an error's own class be found inside `anyhow::Error`, a box or another error.
///
/// `#[derive(Classify)]` does this by itself, unless the type is generic. Without it, the error is
/// looked through, and classed by its source.
///
/// ```
/// use staunch::{BoxError, Class, Classify};
/// #[derive(Debug, thiserror::Error)]
/// #[error("declined")]
/// struct Declined;
///
/// impl Classify for Declined {
///     fn class(&self) -> Class {
///         Class::Permanent
///     }
/// }
///
/// staunch::known_cause!(Declined);
/// # fn main() {
/// assert_eq!(BoxError::from(Declined).class(), Class::Permanent);
/// # }
/// ```
#[macro_export]
macro_rules! known_cause {
    ($error:ty) => {
        $crate::causes::inventory::submit! {{
            #[allow(unused_imports)]
            use $crate::causes::NotAnError as _;
            $crate::causes::KnownCause($crate::causes::Probe::<$error>::find)
        }}
    };
}

/// An entry of [`known_cause!`]: what gives a cause's class, if it is of that type.
#[derive(Debug)]
pub struct KnownCause(pub fn(Cause<'_>) -> Option<&dyn Classify>);

inventory::collect!(KnownCause);

/// Lets [`known_cause!`] take a type that has a class but is no standard error.
#[derive(Debug)]
pub struct Probe<E>(PhantomData<E>);

impl<E: StdError + Classify + 'static> Probe<E> {
    /// `cause`, if it is an `E`.
    pub fn find(cause: Cause<'_>) -> Option<&dyn Classify> {
        Some(cause.downcast_ref::<E>()?)
    }
}

/// What [`Probe`] falls back on.
pub trait NotAnError {
    /// Such a type is never a cause.
    fn find(_cause: Cause<'_>) -> Option<&dyn Classify> {
        None
    }
}

impl<E> NotAnError for Probe<E> {}
