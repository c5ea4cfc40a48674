-- The table of staunch's idempotency records. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_idempotency (
    id          text COLLATE "C" PRIMARY KEY,
    format      smallint    NOT NULL,
    owner       bytea       NOT NULL,
    fingerprint bytea       NOT NULL,
    -- 'done', 'unstorable' or 'pending', which is running until lease_ends and in doubt after it.
    state       text        NOT NULL,
    payload     bytea       NOT NULL,
    lease_ends  timestamptz NOT NULL,
    expires     timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS staunch_idempotency_expires ON staunch_idempotency (expires);
CREATE INDEX IF NOT EXISTS staunch_idempotency_pending ON staunch_idempotency (id)
    WHERE state = 'pending';
