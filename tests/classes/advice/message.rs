//? for a mere message, make it a `staunch::BoxError` with `.map_err(staunch::BoxError::from)`

pub async fn call() {
    let work = || async {
        let result = Err::<(), _>(String::from("no"));
        #[cfg(feature = "fixed")]
        let result = result.map_err(staunch::BoxError::from);
        result
    };
    _ = staunch::retry().idempotent().call(work).await;
}
