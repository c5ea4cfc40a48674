-- Writes a record where there is none, or only an expired one.
--
-- $1 id, $2 owner, $3 fingerprint, $4 state, $5 payload, $6 lease and $7 window in seconds,
-- $8 how long to wait for another transaction's hold on the row, or NULL for the session's limit.
-- Reply: one row with `created`, and the record that was in the way, or NULLs. With neither,
-- another writer came between: ask again.
WITH seen AS (
    SELECT * FROM staunch_idempotency WHERE id = $1 AND expires > statement_timestamp()
), created AS (
    INSERT INTO staunch_idempotency AS old
        (id, format, owner, fingerprint, state, payload, lease_ends, expires)
    SELECT $1, 1, $2, $3, $4, $5,
        statement_timestamp() + make_interval(secs => $6),
        statement_timestamp() + make_interval(secs => $6 + $7)
    -- Looking first keeps a replay from locking the row, which would be a write to the log.
    WHERE NOT EXISTS (SELECT FROM seen)
        AND CASE WHEN $8::text IS NULL THEN true ELSE set_config('lock_timeout', $8, true) <> '' END
    ON CONFLICT (id) DO UPDATE
    SET (format, owner, fingerprint, state, payload, lease_ends, expires) =
        (1, $2, $3, $4, $5, excluded.lease_ends, excluded.expires)
    WHERE old.expires <= statement_timestamp()
    RETURNING 1
)
SELECT count > 0 AS created, format, owner, fingerprint, state, payload,
    date_part('epoch', statement_timestamp() - lease_ends) AS age
FROM (SELECT count(*) FROM created) AS writes LEFT JOIN seen ON true
