//? `NoReply` has no class. Choose one:
//? #[class(uncertain)]   it may have taken effect, as after a timeout
//? `retry` is not a class
//? this needs one field, or one marked `#[source]`

#[derive(staunch::Classify)]
pub enum Missing {
    #[class(permanent)]
    Declined,
    #[cfg_attr(feature = "fixed", class(uncertain))]
    NoReply,
}

#[cfg(not(feature = "fixed"))]
#[derive(staunch::Classify)]
#[class(retry)]
pub struct Misspelt;

#[cfg(not(feature = "fixed"))]
#[derive(staunch::Classify)]
#[class(forward)]
pub struct Ambiguous(std::io::Error, std::io::Error);
