//! What running work can know and say about its record.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use bytes::Bytes;
use parking_lot::Mutex;
use staunch_core::SettingError;
use tokio::sync::SetOnce;

use crate::{
    Error, Idempotency, Key, KeyError,
    detail::Detail,
    store::{RecordId, Reply, Step, StoreError},
};

/// The longest note, in bytes.
pub const MAX_NOTE_LEN: usize = 4096;
/// Each page of doubts carries their replies.
const MAX_REPLY_LEN: usize = 64 << 10;

tokio::task_local! {
    static CURRENT: Claim;
}

/// The running work's view of its record. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Claim(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    idempotency: Idempotency,
    id: RecordId,
    /// The step that renews the owner's lease.
    renewal: Step,
    /// Empty, and so free, for work that never writes one.
    detail: Mutex<Option<Box<Detail>>>,
    may_use_steps: bool,
    lost: SetOnce<()>,
    nothing_happened: AtomicBool,
}

impl Claim {
    pub(crate) fn new(
        idempotency: Idempotency,
        id: RecordId,
        renewal: Step,
        detail: Option<Box<Detail>>,
        may_use_steps: bool,
    ) -> Self {
        let (detail, lost) = (Mutex::new(detail), SetOnce::new());
        Self(Arc::new(Shared {
            idempotency,
            id,
            renewal,
            detail,
            may_use_steps,
            lost,
            nothing_happened: false.into(),
        }))
    }

    /// The claim of the detached work that this task runs, as under
    /// [`IdempotencyLayer`](crate::IdempotencyLayer). It does not cross `tokio::spawn`.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    pub(crate) fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// An idempotency key for the service that the work calls. It has the shape of a UUID, and is
    /// the same for every run of this key, in every process and release.
    pub fn downstream_key(&self) -> String {
        self.0.id.downstream_key()
    }

    /// Writes a note in the record, in place of any earlier one. If the record falls in doubt, even
    /// by a crash, the hook and the operator get it as [`Doubt::note`](crate::Doubt::note). Write
    /// what they will need to look the effect up, such as the gateway's reference.
    ///
    /// # Errors
    /// The note is over [`MAX_NOTE_LEN`], the store failed, or the record is no longer ours.
    pub async fn note(&self, note: impl Into<String>) -> Result<(), Error> {
        let note = note.into();
        if note.len() > MAX_NOTE_LEN {
            return Err(KeyError::TooLong {
                part: "note",
                length: note.len(),
                limit: MAX_NOTE_LEN,
            }
            .into());
        }
        self.write(self.change(|detail| detail.note = Some(note))).await
    }

    /// Says that **every** effect of this work is a [step](Idempotency::step), and gives the key to
    /// run the steps under. If the work then fails or dies, a retry runs it again: the steps that
    /// finished are replayed, and the rest carry on.
    ///
    /// # Errors
    /// The call or the layer lacks [`in_steps`](crate::Call::in_steps), the store failed, or the
    /// record is no longer ours.
    pub async fn key_for_steps(&self) -> Result<Key, Error> {
        let fix = "`key_for_steps` needs `in_steps()` on the call or the layer";
        SettingError::unless(self.0.may_use_steps, "in_steps", false, fix)
            .map_err(Error::Setting)?;
        self.write(self.change(|detail| detail.in_steps = true)).await?;
        let key = self.0.id.key(self.0.renewal.fingerprint).ok_or(StoreError::Unreadable)?;
        Ok(key.for_steps())
    }

    /// Whether the work has [said](Self::key_for_steps) that it runs in steps.
    pub fn is_in_steps(&self) -> bool {
        self.0.detail.lock().as_ref().is_some_and(|detail| detail.in_steps)
    }

    /// Keeps the encoded form of the failure that is about to be returned, so that a layer can give
    /// it to duplicates while the record is in doubt. One of over 64 KiB is not kept.
    pub fn keep_reply(&self, reply: Bytes) {
        self.change(|detail| detail.reply = Some(reply).filter(|it| it.len() <= MAX_REPLY_LEN));
    }

    /// Changes the detail here, and gives it in its stored form.
    pub(crate) fn change(&self, change: impl FnOnce(&mut Detail)) -> Bytes {
        let mut detail = self.0.detail.lock();
        let detail = detail.get_or_insert_default();
        change(detail);
        detail.write()
    }

    async fn write(&self, detail: Bytes) -> Result<(), Error> {
        let Shared { idempotency, id, renewal, .. } = &*self.0;
        match idempotency.apply(id, &Step { detail, ..renewal.clone() }).await? {
            Reply::Applied => Ok(()),
            Reply::Refused(_) => Err(Error::InProgress),
        }
    }

    /// Says that the failure about to be returned left no effect, which frees the key. It does
    /// nothing if the work then waits for anything, succeeds, panics or is dropped.
    pub fn nothing_happened(&self) {
        self.0.nothing_happened.store(true, SeqCst);
    }

    /// Whether the lease has run out or passed to someone else, who may settle the record and run
    /// the work again. Work that has not had its effect yet should stop.
    pub fn is_lost(&self) -> bool {
        self.0.lost.initialized()
    }

    /// Waits until [`is_lost`](Self::is_lost).
    pub async fn lost(&self) {
        self.0.lost.wait().await;
    }

    /// Runs the work. If it goes on after saying that nothing happened, it may yet have an effect.
    pub(crate) async fn watching<F: Future>(&self, work: F) -> F::Output {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|cx| {
            let polled = work.as_mut().poll(cx);
            if polled.is_pending() && self.says_nothing_happened() {
                self.0.nothing_happened.store(false, SeqCst);
            }
            polled
        })
        .await
    }

    /// Marks the lease lost. Returns true the first time.
    pub(crate) fn lose(&self) -> bool {
        self.0.lost.set(()).is_ok()
    }

    pub(crate) fn says_nothing_happened(&self) -> bool {
        self.0.nothing_happened.load(SeqCst)
    }
}
