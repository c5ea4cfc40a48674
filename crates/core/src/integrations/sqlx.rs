//! What an `sqlx::Error` means, and the errors that staunch adds to sqlx's.

use std::{error::Error as StdError, io};

use sqlx::error::{DatabaseError, ErrorKind};

use crate::{BoxError, Class, Classifier, Classify, Failure, Kind, Stop};

/// A failure that staunch found. It travels inside an `sqlx::Error`: see [`Fault::of`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// An update matched no row of the version that was read.
    #[error("{}", self.message())]
    Conflict,
    /// An earlier statement failed or was dropped, so the transaction can only roll back.
    #[error("{}", self.message())]
    Aborted,
    /// The transaction was ended by a statement of the user's own, such as COMMIT, so part of it may have
    /// been committed.
    #[error("{}", self.message())]
    Ended,
    /// On MySQL the statement would commit the transaction part way, as DDL does. It was not sent.
    #[error("{}", self.message())]
    WouldCommit,
    /// The transaction claimed an idempotency key and did not complete the claim, so it cannot commit.
    #[error("{}", self.message())]
    OpenClaim,
    /// The reply to COMMIT was lost, and the transaction is known not to have committed.
    #[error("{}", self.message())]
    RolledBack,
    /// COMMIT was sent, and what became of it could not be learnt.
    #[error("{}", self.message())]
    Uncertain,
    /// The deadline ended before COMMIT was sent.
    #[error(transparent)]
    Stopped(Stop),
}

impl Fault {
    /// The fault inside `error`, if staunch made it.
    pub fn of(error: &sqlx::Error) -> Option<Self> {
        match error {
            sqlx::Error::Database(error) => error.try_downcast_ref::<Refusal>().map(|own| own.0),
            sqlx::Error::Io(error) => error.get_ref()?.downcast_ref().copied(),
            _ => None,
        }
    }
}

/// What may have reached the server is an I/O error, which no caller takes for a refusal.
impl From<Fault> for sqlx::Error {
    fn from(fault: Fault) -> Self {
        let kind = match fault {
            Fault::Conflict | Fault::Aborted | Fault::WouldCommit | Fault::OpenClaim => {
                return Refusal(fault).into();
            }
            Fault::Stopped(Stop::DeadlineExceeded) => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::ConnectionAborted,
        };
        Self::Io(io::Error::new(kind, fault))
    }
}

impl Fault {
    fn message(self) -> &'static str {
        match self {
            Self::Conflict => "the row has changed since it was read",
            Self::Aborted => {
                "an earlier statement failed or was dropped, so the transaction cannot commit; \
                 put a statement that may fail in a savepoint"
            }
            Self::Ended => {
                "a statement ended the transaction, and part of it may have been committed; \
                 the cause is a COMMIT or ROLLBACK of your own, or on MySQL, DDL or a deadlock that \
                 the transaction did not see"
            }
            Self::WouldCommit => {
                "on MySQL this statement would commit the transaction part way, so it was not \
                 sent; run it on the pool"
            }
            Self::OpenClaim => "an idempotency claim was not completed, so nothing was committed",
            Self::RolledBack => "the reply to COMMIT was lost, and nothing was committed",
            Self::Uncertain => "COMMIT was sent, and it is not known whether it took effect",
            Self::Stopped(stop) => stop.name(),
        }
    }
}

/// A fault in the form of a database's own refusal.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Refusal(Fault);

impl DatabaseError for Refusal {
    fn message(&self) -> &str {
        self.0.message()
    }

    fn as_error(&self) -> &(dyn StdError + Send + Sync + 'static) {
        self
    }

    fn as_error_mut(&mut self) -> &mut (dyn StdError + Send + Sync + 'static) {
        self
    }

    fn into_error(self: Box<Self>) -> BoxError {
        self
    }

    fn kind(&self) -> ErrorKind {
        ErrorKind::Other
    }
}

impl Classify for Fault {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        match self {
            Self::Conflict => Class::Conflict.into(),
            Self::Aborted | Self::WouldCommit | Self::OpenClaim => Class::Permanent.into(),
            Self::Ended => Failure::from(Class::Permanent).in_doubt(true),
            Self::RolledBack => Class::Transient.into(),
            Self::Uncertain => Class::Uncertain.into(),
            Self::Stopped(stop) => stop.failure().in_doubt(false),
        }
    }
}

/// The classes of `sqlx::Error`, which a policy uses by default.
///
/// It assumes that the statement ran outside a transaction, so a lost connection is
/// [`Class::Uncertain`]. `Database::run` knows better.
#[derive(Clone, Copy, Debug, Default)]
pub struct Errors;

impl<T> Classifier<T, sqlx::Error> for Errors {
    fn classify(&self, result: &Result<T, sqlx::Error>) -> Option<Failure> {
        result.as_ref().err().map(failure)
    }

    fn kind(&self, result: &Result<T, sqlx::Error>) -> Option<Kind> {
        Classify::kind(result.as_ref().err()?)
    }
}

/// As [`Errors`] sees it.
impl Classify for sqlx::Error {
    fn class(&self) -> Class {
        failure(self).class
    }

    fn failure(&self) -> Failure {
        failure(self)
    }

    fn kind(&self) -> Option<Kind> {
        match self {
            Self::Io(error) => Some(Kind::Io(error.kind())),
            Self::PoolTimedOut => Some(Kind::Named("pool timed out")),
            _ => None,
        }
    }
}

/// What `error` means, as [`Errors`] sees it. Use it to write `Classify` for an error of your own.
pub fn failure(error: &sqlx::Error) -> Failure {
    use sqlx::Error::*;
    if let Some(fault) = Fault::of(error) {
        return fault.failure();
    }
    match error {
        #[cfg(feature = "mysql")]
        Database(error) if let Some(error) = error.try_downcast_ref() => {
            super::mysql::failure(error)
        }
        Database(error) => match error.code() {
            Some(code) if code.len() == 5 => of_sqlstate(&code),
            code => of_sqlite_code(code.and_then(|code| code.parse().ok())).into(),
        },
        Io(error) if error.class() == Class::Transient => Class::Transient.into(),
        Io(_) | WorkerCrashed => Class::Uncertain.into(),
        // The pool retries a refused connection until it times out.
        PoolTimedOut | Tls(_) => Class::Transient.into(),
        RowNotFound => Class::Permanent.into(),
        Configuration(_) | InvalidArgument(_) | Encode(_) | TypeNotFound { .. } | PoolClosed => {
            Failure::from(Class::Permanent).local()
        }
        // The statement ran, and the program cannot read its rows.
        ColumnDecode { .. } | Decode(_) | ColumnNotFound(_) | ColumnIndexOutOfBounds { .. } => {
            Failure::from(Class::Broken).local()
        }
        _ => Class::Broken.into(),
    }
}

fn of_sqlstate(code: &str) -> Failure {
    let class = match (code, code.get(..2).unwrap_or_default()) {
        // Serialisation failure, deadlock, lock not available.
        ("40001" | "40P01" | "55P03", _) => Class::Conflict,
        // Refused at the door: starting up, too many connections, unreachable.
        ("57P03" | "53300" | "08001" | "08004", _) => Class::Transient,
        // The server stopped the statement, which is a timeout with a known outcome.
        ("57014", _) => return Failure::from(Class::Uncertain).in_doubt(false),
        // The session ended, perhaps just after the statement committed.
        ("40003" | "25P03" | "25P04", _) | (_, "08" | "57" | "53") => Class::Uncertain,
        (_, "58" | "XX") => Class::Broken,
        _ => Class::Permanent,
    };
    class.into()
}

fn of_sqlite_code(extended: Option<u32>) -> Class {
    match extended.map(|code| code & 0xff) {
        // BUSY, LOCKED.
        Some(5 | 6) => Class::Conflict,
        // NOMEM, IOERR, CORRUPT, FULL.
        Some(7 | 10 | 11 | 13) => Class::Broken,
        _ => Class::Permanent,
    }
}
