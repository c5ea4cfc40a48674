//? StdErrorElseUseIntoAnyhowOrBoxed

pub async fn call(policy: staunch::Policy) -> Result<(), staunch::BoxError> {
    let result = policy.call(|| async { Ok::<_, staunch::BoxError>(()) }).await;
    #[cfg(feature = "fixed")]
    let result = result.map_err(|error| error.boxed());
    Ok(result?)
}
