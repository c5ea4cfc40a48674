//! A suite for your own [`Store`].

use std::time::Duration;

use futures_util::future::join_all;
use staunch_core::BoxError;

use crate::store::{Claim, Entry, Lease, Owner, Record, Status, Store};

const HOUR: Duration = Duration::from_secs(3600);
const NOW: Option<Duration> = Some(Duration::ZERO);

/// Checks that `store` keeps the contract of [`Store`]. It takes under a second, and writes only
/// under random names.
///
/// # Errors
/// The store's own.
///
/// # Panics
/// The store breaks a rule, which the message names.
pub async fn check_store(store: &impl Store) -> Result<(), BoxError> {
    let log = || Log { store, saga: format!("suite-{}", Owner::random()) };
    log().fences_owners().await?;
    log().gives_each_saga_to_one_of_many().await?;
    log().claims_what_is_due().await?;
    log().lists_parked().await?;
    log().forgets_what_has_expired().await
}

struct Log<'a, S> {
    store: &'a S,
    saga: String,
}

fn lease(length: Duration) -> Lease {
    Lease { owner: Owner::random(), length }
}

fn entry(number: u32, status: Status, due_in: Option<Duration>) -> Entry<'static> {
    let reason = (status == Status::Parked).then_some("why");
    Entry { number, status, progress: "later", reason, due_in }
}

fn due(most: u32, mark: &str) -> Claim<'_> {
    Claim::Due { most, mark, others_after: HOUR }
}

impl<S: Store> Log<'_, S> {
    async fn create(&self, id: &str, lease: Lease) -> Result<bool, BoxError> {
        let (id, status, progress) = (id.into(), Status::Active, "at first".into());
        let record =
            Record { id, status, input: vec![0, 255], progress, reason: None, parked_at: None };
        self.store.create(&self.saga, &record, lease).await
    }

    async fn write(&self, id: &str, lease: Lease, entry: Entry<'_>) -> Result<bool, BoxError> {
        self.store.write(&self.saga, id, lease.owner, entry).await
    }

    async fn claim(&self, which: Claim<'_>) -> Result<Vec<Record>, BoxError> {
        self.store.claim(&self.saga, which, lease(HOUR)).await
    }

    async fn fences_owners(&self) -> Result<(), BoxError> {
        let (id, old, active) = ("x' \"é", lease(Duration::ZERO), Status::Active);
        assert!(self.create(id, old).await?, "a new ID is free");
        assert!(!self.create(id, lease(HOUR)).await?, "an active saga holds its ID");
        assert!(self.write(id, old, entry(2, active, None)).await?, "an owner outlasts its lease");
        assert!(self.write(id, old, entry(2, active, None)).await?, "a repeat is accepted");
        assert!(!self.write(id, old, entry(1, active, None)).await?, "a late entry is refused");
        assert!(
            !self.write("absent", old, entry(1, active, None)).await?,
            "a write creates nothing"
        );

        let new = lease(HOUR);
        let taken = self.store.claim(&self.saga, Claim::IfDue(id), new).await?;
        let taken = Vec::from_iter(taken.iter().map(|it| (&*it.id, &*it.progress, &*it.input)));
        assert_eq!(taken, [(id, "later", &[0, 255][..])], "a claim gives the record as written");
        assert!(
            !self.write(id, old, entry(3, Status::Done, NOW)).await?,
            "the old owner is fenced"
        );
        assert!(!self.store.renew(&self.saga, id, old).await?, "the old owner cannot renew");
        assert!(self.store.renew(&self.saga, id, new).await?, "the new owner can renew");
        assert!(self.write(id, new, entry(1, active, None)).await?, "its entries count from 1");
        for which in [due(9, ""), Claim::IfDue(id), Claim::Parked(id)] {
            assert!(self.claim(which).await?.is_empty(), "a leased saga is not claimed");
        }
        Ok(())
    }

    async fn gives_each_saga_to_one_of_many(&self) -> Result<(), BoxError> {
        let ids = Vec::from_iter((0..40).map(|number| (number % 10).to_string()));
        let created = join_all(ids.iter().map(|id| self.create(id, lease(Duration::ZERO)))).await;
        let created = created.into_iter().collect::<Result<Vec<_>, _>>()?;
        assert_eq!(created.iter().filter(|it| **it).count(), 10, "one creator wins each ID");
        let mut claimed = 0;
        for records in join_all((0..8).map(|_| self.claim(due(3, "")))).await {
            claimed += records?.len();
        }
        assert_eq!(claimed + self.claim(due(99, "")).await?.len(), 10, "one claim wins each saga");
        Ok(())
    }

    async fn claims_what_is_due(&self) -> Result<(), BoxError> {
        let owner = lease(HOUR);
        for (id, due_in) in [("a", NOW), ("b", NOW), ("c", NOW), ("later", Some(HOUR))] {
            self.create(id, owner).await?;
            let waiting = Entry { reason: Some("waiting"), ..entry(1, Status::Active, due_in) };
            self.write(id, owner, waiting).await?;
            self.store.renew(&self.saga, id, owner).await?;
        }
        assert!(self.claim(due(9, "l%r")).await?.is_empty(), "a claim takes only its own version");
        assert_eq!(
            self.claim(due(2, "ate")).await?.len(),
            2,
            "a renewal leaves a waiting saga due"
        );
        let orphans = Claim::Due { most: 9, mark: "other", others_after: Duration::ZERO };
        let rest = self.claim(orphans).await?;
        assert!(rest.len() == 1 && rest[0].reason.is_none(), "any version is taken in the end");
        Ok(())
    }

    async fn lists_parked(&self) -> Result<(), BoxError> {
        let owner = lease(HOUR);
        for id in ["c", "B", "a", "b"] {
            self.create(id, owner).await?;
            self.write(id, owner, entry(1, Status::Parked, NOW)).await?;
        }
        assert!(self.claim(due(9, "")).await?.is_empty(), "a parked saga is never due");
        let page = self.store.parked(&self.saga, "B", 2).await?;
        assert_eq!(
            Vec::from_iter(page.iter().map(|it| &it.id)),
            ["a", "b"],
            "IDs are in byte order"
        );
        assert!(
            page[0].reason.is_some() && page[0].parked_at.is_some(),
            "it has a reason and a time"
        );
        let resumed = self.claim(Claim::Parked("a")).await?;
        assert!(resumed.len() == 1 && resumed[0].reason.is_none(), "a claim clears the reason");
        Ok(())
    }

    async fn forgets_what_has_expired(&self) -> Result<(), BoxError> {
        let owner = lease(HOUR);
        for status in Status::FINISHED {
            for (id, window) in [(status.name(), Some(HOUR)), ("expired", NOW)] {
                let owner = if id == "expired" { lease(HOUR) } else { owner };
                assert!(self.create(id, owner).await?, "an expired saga does not hold its ID");
                self.write(id, owner, entry(1, status, window)).await?;
                assert!(!self.create(id, owner).await?, "a late start is refused");
            }
        }
        assert_eq!(self.store.purge(&self.saga, 9).await?, 1, "only what has expired is purged");
        assert!(self.store.read(&self.saga, "expired").await?.is_none(), "a purge deletes");
        for status in Status::FINISHED {
            let kept = self.store.read(&self.saga, status.name()).await?.map(|it| it.status);
            assert_eq!(kept, Some(status), "a finished saga is kept for its window");
        }
        Ok(())
    }
}
