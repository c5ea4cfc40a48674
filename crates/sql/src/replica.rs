//! Choosing the replica for a transaction.

use std::time::Duration;

use staunch_core::{
    Deadline,
    gate::Verdict,
    nested::{Load, View},
};
use tokio::time::{sleep, timeout};

use crate::{Backend, Database, Isolation, connection::Borrowed, text::Effects};

/// How long a server has to answer before the other is used.
const PATIENCE: Duration = Duration::from_secs(1);
/// The pauses between looks at a replica that is behind, in milliseconds.
const CATCH_UP: [u64; 4] = [0, 2, 8, 30];

/// Begins on the replica, if there is one that suits and answers.
///
/// A cache keeps what its loader reads. So there the replica must first have replayed all that the
/// primary has committed.
pub(crate) async fn open<DB: Backend>(database: &Database<DB>) -> Option<(Borrowed<DB>, View)> {
    let mode = database.mode;
    // A standby refuses serialisable transactions.
    let suits = mode.read_only && mode.isolation != Some(Isolation::Serializable);
    let (replica, circuit) = database.replica.as_ref().filter(|_| suits)?;
    let mut permit = circuit.permit().ok()?;
    let patience =
        || Deadline::current().remaining().map_or(PATIENCE, |left| PATIENCE.min(left / 2));
    let mut wanted = None;
    if Load::is_running() {
        let ask =
            async { DB::log_position(&mut *database.primary.connections.acquire().await?).await };
        // Without the primary, the replica is read as it is.
        wanted = timeout(patience(), Box::pin(ask)).await.ok().and_then(Result::ok).flatten();
    }
    let begin = async {
        let mut connection = replica.connections.acquire().await?;
        if let Some(wanted) = wanted
            && !catches_up::<DB>(&mut connection, wanted).await?
        {
            return Ok(None);
        }
        Borrowed::begin(replica, connection, mode, Effects::default()).await.map(Some)
    };
    let Ok(Ok(begun)) = timeout(patience(), Box::pin(begin)).await else {
        permit.finish(Verdict::Unhealthy);
        return None;
    };
    let (mut borrowed, _) = begun?;
    borrowed.permit = Some(permit);
    Some((borrowed, if wanted.is_some() { View::Snapshot } else { View::Lagging }))
}

async fn catches_up<DB: Backend>(replica: &mut DB::Connection, wanted: i64) -> sqlx::Result<bool> {
    for pause in CATCH_UP {
        if pause > 0 {
            sleep(Duration::from_millis(pause)).await;
        }
        match DB::replayed_position(replica).await? {
            Some(replayed) if replayed < wanted => {}
            replayed => return Ok(replayed.is_some()),
        }
    }
    Ok(false)
}
