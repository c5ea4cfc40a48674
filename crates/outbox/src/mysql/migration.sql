-- The messages of staunch's outboxes. Times are microseconds since 1970. Safe to run again.

-- A transaction locks its order key's row here. A row that nobody has locked can be deleted.
CREATE TABLE IF NOT EXISTS staunch_outbox_keys (
    id   VARBINARY(511) NOT NULL PRIMARY KEY,
    used BIGINT         NOT NULL,
    INDEX by_use (used)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

CREATE TABLE IF NOT EXISTS staunch_outbox (
    id        BIGINT         NOT NULL AUTO_INCREMENT PRIMARY KEY,
    -- When it may be claimed: after its delay, its backoff or its lease. NULL if behind or parked.
    due       BIGINT,
    enqueued  BIGINT         NOT NULL,
    attempts  BIGINT         NOT NULL DEFAULT 0,
    format    INT            NOT NULL,
    in_doubt  SMALLINT       NOT NULL DEFAULT 0,
    -- Every collation of text takes some different names and keys for one.
    outbox    VARBINARY(255) NOT NULL,
    -- 'ready', 'held', 'behind', 'no_effect' or 'in_doubt'.
    state     VARBINARY(10)  NOT NULL DEFAULT 'ready',
    `key`     VARBINARY(32)  NOT NULL,
    order_key VARBINARY(255),
    owner     VARBINARY(16),
    tried     BIGINT,
    cause     MEDIUMBLOB,
    trace     BLOB,
    payload   MEDIUMBLOB     NOT NULL,
    INDEX by_due (outbox, due),
    INDEX by_order (outbox, order_key, id)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
