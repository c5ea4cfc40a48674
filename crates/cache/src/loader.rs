//! The user's loader, and where its answers go.

use std::{sync::Arc, time::Duration};

use staunch_core::nested::{Load, holds_a_transaction};

use crate::{entry::Entry, shared::Key};

/// How long such a caller waits at first. It doubles each time that a load is taken over.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(100);

pub(crate) type Answers<V> = [Option<Arc<Entry<V>>>];

/// Loads keys, and gives a value or "not found" for each in order.
pub(crate) trait Loader<V, E>: FnMut(Vec<Key>) -> Self::Loading {
    type Loading: Future<Output = Result<Vec<Option<V>>, E>>;
}

impl<V, E, F, L> Loader<V, E> for L
where
    L: FnMut(Vec<Key>) -> F,
    F: Future<Output = Result<Vec<Option<V>>, E>>,
{
    type Loading = F;
}

pub(crate) fn may_hold_up_a_load() -> bool {
    Load::is_running() || holds_a_transaction()
}
