-- The log of staunch's sagas. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_sagas (
    saga     TEXT    NOT NULL,
    id       TEXT    NOT NULL,
    -- 'active', 'parked', 'done', 'undone' or 'abandoned'.
    status   TEXT    NOT NULL,
    input    BLOB    NOT NULL,
    progress TEXT    NOT NULL,
    reason   TEXT,
    owner    BLOB    NOT NULL,
    entries  INTEGER NOT NULL,
    -- When an active saga's lease or wait ends, or a finished one's window; or when it was parked.
    -- It is in microseconds since 1970.
    due      INTEGER NOT NULL,
    -- A random number for each start and each claim.
    stamp    INTEGER NOT NULL,
    PRIMARY KEY (saga, id)
);
CREATE INDEX IF NOT EXISTS staunch_sagas_due ON staunch_sagas (status, saga, due);
