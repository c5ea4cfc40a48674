-- The table of staunch's idempotency records. Times are microseconds since 1970. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_idempotency (
    id          TEXT    NOT NULL PRIMARY KEY,
    format      INTEGER NOT NULL,
    owner       BLOB    NOT NULL,
    fingerprint BLOB    NOT NULL,
    -- 'done', 'unstorable', 'released' or 'pending', which is running until lease_ends and then in doubt.
    state       TEXT    NOT NULL,
    payload     BLOB    NOT NULL,
    lease_ends  INTEGER NOT NULL,
    expires     INTEGER NOT NULL,
    -- A random number for each write, and that of the write before.
    stamp       INTEGER NOT NULL,
    replaces    INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS staunch_idempotency_expires ON staunch_idempotency (expires);
CREATE INDEX IF NOT EXISTS staunch_idempotency_pending ON staunch_idempotency (id)
    WHERE state = 'pending';
