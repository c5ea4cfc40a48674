-- The log of staunch's sagas. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_sagas (
    saga     text COLLATE "C" NOT NULL,
    id       text COLLATE "C" NOT NULL,
    -- 'active', 'parked', 'done', 'undone' or 'abandoned'.
    status   text        NOT NULL,
    input    bytea       NOT NULL,
    progress text        NOT NULL,
    reason   text,
    owner    bytea       NOT NULL,
    entries  bigint      NOT NULL,
    -- When an active saga's lease or wait ends, or a finished one's window; or when it was parked.
    due      timestamptz NOT NULL,
    PRIMARY KEY (saga, id)
);
-- It leads with the status so that a look-up by name and ID can never be planned on it.
CREATE INDEX IF NOT EXISTS staunch_sagas_due ON staunch_sagas (status, saga, due);
