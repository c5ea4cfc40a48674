//! What joins staunch's errors to other crates' types. The orphan rule puts it here.

#[cfg(feature = "anyhow")]
pub mod anyhow;
#[cfg(feature = "http-client")]
pub mod client;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "http")]
pub mod problem;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sqlx")]
pub mod sqlx;
#[cfg(feature = "tonic")]
pub mod status;

/// For an error that has a `Problem`: makes `?` turn it into a gRPC status too.
#[cfg(feature = "tonic")]
#[doc(hidden)]
#[macro_export]
macro_rules! status_from_problem {
    ($error:ty $(, $($generics:tt)*)?) => {
        impl$(<$($generics)*>)? From<$error> for $crate::integrations::status::Status {
            fn from(error: $error) -> Self {
                $crate::problem::Problem::from(error).into()
            }
        }
    };
}

/// Says what a failure's status cannot, as a header of HTTP or gRPC.
///
/// | Value | Meaning |
/// |---|---|
/// | `unknown` | the handler may have had an effect before it failed |
/// | `in-doubt` | so it may, and that is recorded under the request's key, so a retry cannot help |
/// | `in-progress` | the first request with this key is still running |
/// | `done` | the first request with this key finished, but its response was not kept |
pub const EFFECT: &str = "x-effect";

/// Is `true` on a failure that a policy behind the server has given up on already.
pub const GAVE_UP: &str = "x-gave-up";

/// The status of `value`, if it is a response of reqwest's.
pub fn kind_of_response(_value: &dyn std::any::Any) -> Option<crate::Kind> {
    #[cfg(feature = "reqwest")]
    if let Some(response) = _value.downcast_ref::<reqwest::Response>() {
        return Some(crate::Kind::Status(response.status().as_u16()));
    }
    None
}
