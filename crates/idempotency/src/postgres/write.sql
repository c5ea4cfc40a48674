-- Claims, renews, takes over or completes a record. `Entry::advance` in record.rs is the definition.
--
-- $1 id, $2 owner, $3 fingerprint, $4 state, $5 payload, $6 lease and $7 window in seconds,
-- $8 whether it may write where there is no record,
-- $9 the owner that it may replace (or NULL) after $10 seconds in doubt.
-- Reply: one row. `written` says whether it wrote; the rest is the record as it was before, or
-- NULLs. `allowed` without `written` means that another writer came between: ask again.
WITH seen AS (
    SELECT * FROM staunch_idempotency WHERE id = $1 AND expires > statement_timestamp()
), decision AS (
    -- Deciding first keeps a replay from locking the row, which would be a write to the log.
    SELECT coalesce(
        (SELECT format = 1 AND state = 'pending' AND (
            owner = $2 OR (owner = $9 AND lease_ends + make_interval(secs => $10) <= statement_timestamp())
        ) IS TRUE FROM seen),
        $8
    ) AS allowed
), written AS (
    INSERT INTO staunch_idempotency AS old
        (id, format, owner, fingerprint, state, payload, lease_ends, expires)
    SELECT $1, 1, $2, $3, $4, $5,
        statement_timestamp() + make_interval(secs => $6),
        statement_timestamp() + make_interval(secs => $6 + $7)
    FROM decision
    -- The lock keeps a renewal from bringing back a row that is being deleted.
    WHERE allowed AND ($8 OR EXISTS (SELECT FROM staunch_idempotency WHERE id = $1 FOR UPDATE))
    ON CONFLICT (id) DO UPDATE
    SET (format, owner, fingerprint, state, payload, lease_ends, expires) = (
        1, excluded.owner, excluded.fingerprint, excluded.state, excluded.payload,
        excluded.lease_ends, excluded.expires
    )
    WHERE old.expires <= statement_timestamp()
        OR (old.owner, old.state, old.lease_ends) = (SELECT owner, state, lease_ends FROM seen)
    RETURNING 1
)
SELECT EXISTS (SELECT FROM written) AS written, allowed, format, owner, fingerprint, state, payload,
    extract(epoch FROM statement_timestamp() - lease_ends)::float8 AS age
FROM decision LEFT JOIN seen ON true
