//! anyhow's errors, on their way into a policy and out of it.

use std::{fmt, sync::Arc};

use crate::{BoxError, Class, Classify, Error, Failure, Kind, Stop, causes};

/// By the causes in its chain. See [`ByCauses`](crate::ByCauses).
impl Classify for anyhow::Error {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        match self.downcast_ref::<Summary>() {
            Some(summary) => summary.failure.of_one_step(),
            None => causes::failure(self.as_ref()),
        }
    }

    fn kind(&self) -> Option<Kind> {
        causes::kind(self.as_ref())
    }
}

impl<E: Into<anyhow::Error>> Error<E> {
    /// Gives the call's own error as anyhow's, so that `downcast_ref` still finds it. If staunch
    /// ended the call, or it may have taken effect, a [`Summary`] is added as its context.
    ///
    /// ```
    /// use staunch::{Class, Classify, Error};
    /// # use std::io;
    /// let failed = Error::failed(io::Error::from(io::ErrorKind::TimedOut), Class::Uncertain);
    /// let report = failed.into_anyhow();
    /// assert!(report.is::<io::Error>());
    /// assert!(report.failure().may_have_taken_effect);
    /// ```
    pub fn into_anyhow(self) -> anyhow::Error {
        let (last, summary) = match self {
            Self::Failed { error, failure } if !failure.may_have_taken_effect => {
                return error.into();
            }
            Self::Failed { error, failure } => {
                (Some(error), Summary { reason: None, failure, cause: None })
            }
            Self::Stopped { reason, last, failure, cause } => {
                (last, Summary { reason: Some(reason), failure, cause })
            }
        };
        match last {
            Some(last) => last.into().context(summary),
            None => anyhow::Error::msg(summary),
        }
    }
}

/// How a call ended, as the context of an `anyhow::Error`. `downcast_ref` finds it.
#[derive(Clone, Debug)]
pub struct Summary {
    /// Why staunch ended the call, if it did.
    pub reason: Option<Stop>,
    /// The class of the ending, and whether any attempt may have taken effect.
    pub failure: Failure,
    cause: Option<Arc<BoxError>>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reason: Some(reason), failure, cause } = self.clone() else {
            return write!(f, "the call {}", causes::IN_DOUBT);
        };
        Error::<String>::Stopped { reason, last: None, failure, cause }.fmt(f)
    }
}
