-- The table of staunch's idempotency records. Times are microseconds since 1970. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_idempotency (
    -- Every collation of text takes some different keys for one.
    id          VARBINARY(3000) NOT NULL PRIMARY KEY,
    format      SMALLINT        NOT NULL,
    owner       VARBINARY(16)   NOT NULL,
    fingerprint VARBINARY(32)   NOT NULL,
    -- 'done', 'unstorable', 'released' or 'pending', which is running until lease_ends and then in doubt.
    state       VARBINARY(10)   NOT NULL,
    payload     LONGBLOB        NOT NULL,
    lease_ends  BIGINT          NOT NULL,
    expires     BIGINT          NOT NULL,
    -- A random number for each write, and that of the write before.
    stamp       BIGINT          NOT NULL,
    replaces    BIGINT          NOT NULL,
    INDEX by_expiry (expires),
    INDEX by_state (state, id)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
