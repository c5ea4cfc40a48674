//! Finding the failure, if any, in a call's result.

use std::fmt::Display;

use crate::{Class, Classify, Failure, Kind};

/// Decides whether a result is a failure, and of which class. An `Ok` can be one, like a 503.
///
/// Any `Fn(&Result<T, E>) -> Option<Class>` is a classifier, where `None` is success.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot classify a `Result<{T}, {E}>`",
    note = "if `{E}` is yours, add `#[derive(staunch::Classify)]`, and a `#[class(…)]` to each variant",
    note = "for any other standard error, put `.classify(staunch::ByCauses)` before `.call` or on the layer",
    note = "for a report of eyre or miette, put `.classify(staunch::ByReport)` there",
    note = "for a mere message, make it a `staunch::BoxError` with `.map_err(staunch::BoxError::from)`",
    note = "a closure given to `.classify` takes `&Result<{T}, {E}>` and returns `Option<Class>`"
)]
pub trait Classifier<T, E> {
    /// The failure in `result`. `None` means that the service did its job; an `Err` judged so,
    /// such as "not found", goes to the caller as a permanent error.
    fn classify(&self, result: &Result<T, E>) -> Option<Failure>;

    /// False for a success that never called the service, and so shows nothing of its health.
    #[inline]
    fn reached_service(&self, _value: &T) -> bool {
        true
    }

    /// The name of the failure in events.
    fn kind(&self, _result: &Result<T, E>) -> Option<Kind> {
        None
    }

    /// The failure's own text, for events. Only [`WithText`] gives any.
    fn text(&self, _result: &Result<T, E>) -> Option<String> {
        None
    }
}

impl<T, E, F: Fn(&Result<T, E>) -> Option<Class>> Classifier<T, E> for F {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        self(result).map(Failure::from)
    }
}

/// The default classifier: every `Ok` is a success, and errors implement [`Classify`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ByClass;

impl<T, E: Classify> Classifier<T, E> for ByClass {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        result.as_ref().err().map(E::failure)
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        result.as_ref().err()?.kind()
    }
}

/// The classifier behind `classify_err`: every `Ok` is a success, and a function classes errors.
#[derive(Clone, Copy, Debug)]
pub struct ByError<F>(pub F);

impl<T, E, F: Fn(&E) -> Class> Classifier<T, E> for ByError<F> {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        result.as_ref().err().map(|error| self.0(error).into())
    }
}

/// The classifier behind `log_error_text`: it adds each error's own text to events.
#[derive(Clone, Copy, Debug)]
pub struct WithText<C>(pub C);

impl<T, E: Display, C: Classifier<T, E>> Classifier<T, E> for WithText<C> {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        self.0.classify(result)
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        self.0.kind(result)
    }

    fn text(&self, result: &Result<T, E>) -> Option<String> {
        result.as_ref().err().map(E::to_string)
    }
}
