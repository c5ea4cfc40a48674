//? staunch does not know which failures of `PayError` are safe to retry
//? if the type is yours, add `#[derive(staunch::Classify)]`, and a `#[class(…)]` to each variant

#[cfg_attr(feature = "fixed", derive(staunch::Classify))]
pub enum PayError {
    #[cfg_attr(feature = "fixed", class(permanent))]
    Declined,
}

pub async fn pay() {
    _ = staunch::retry().call(|| async { Err::<(), _>(PayError::Declined) }).await;
}
