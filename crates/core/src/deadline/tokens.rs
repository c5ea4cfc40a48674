//! The cancellation tokens of a deadline and its ancestors.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

/// A set of tokens. They are only watched, never given children, so a long-lived token holds
/// nothing for calls that have ended.
#[derive(Clone, Debug, Default)]
pub(super) struct Tokens(Option<Arc<Vec<CancellationToken>>>);

impl Tokens {
    pub(super) const NONE: Self = Self(None);

    #[inline]
    pub(super) fn as_slice(&self) -> &[CancellationToken] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    pub(super) fn with(self, token: CancellationToken) -> Self {
        if self.as_slice().contains(&token) {
            return self;
        }
        let mut tokens = self.0.unwrap_or_default();
        Arc::make_mut(&mut tokens).push(token);
        Self(Some(tokens))
    }

    pub(super) fn and(&self, other: &Self) -> Self {
        if self.0.is_none() {
            return other.clone();
        }
        other.as_slice().iter().cloned().fold(self.clone(), Self::with)
    }
}
