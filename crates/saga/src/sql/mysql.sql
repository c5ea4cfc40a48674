-- The log of staunch's sagas. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_sagas (
    -- Every collation of text takes some different IDs for one.
    saga     VARBINARY(255) NOT NULL,
    id       VARBINARY(255) NOT NULL,
    -- 'active', 'parked', 'done', 'undone' or 'abandoned'.
    status   VARBINARY(10)  NOT NULL,
    input    LONGBLOB       NOT NULL,
    progress LONGBLOB       NOT NULL,
    reason   BLOB,
    owner    VARBINARY(16)  NOT NULL,
    entries  BIGINT         NOT NULL,
    -- When an active saga's lease or wait ends, or a finished one's window; or when it was parked.
    -- It is in microseconds since 1970.
    due      BIGINT         NOT NULL,
    -- A random number for each start and each claim.
    stamp    BIGINT         NOT NULL,
    PRIMARY KEY (saga, id),
    INDEX by_due (status, saga, due)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
