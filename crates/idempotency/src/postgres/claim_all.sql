-- Makes a running record for each step whose ID has no row.
--
-- Arrays with an element for each step: $1 IDs, $2 owners, $3 fingerprints, $4 leases and $5 windows
-- in seconds. $6 is how long to wait for another transaction's hold on a row.
-- Reply: for each step in order, `written`, and the record that was in the way, or NULLs. With
-- neither, the step must be sent alone.
--
-- The subqueries around the arrays hide their length, so that one plan serves every batch.
WITH step AS MATERIALIZED (
    SELECT new.*, old.*
    FROM unnest(
        (SELECT $1::text[]), (SELECT $2::bytea[]), (SELECT $3::bytea[]),
        (SELECT $4::float8[]), (SELECT $5::float8[])
    ) WITH ORDINALITY AS new (id, asker, request, lease, kept_for, number)
    LEFT JOIN LATERAL (
        SELECT format, owner, fingerprint, state, payload, lease_ends FROM staunch_idempotency
        WHERE id = new.id AND expires > statement_timestamp()
        -- This keeps it a look-up in the index, whatever the table's statistics say.
        LIMIT 1
    ) AS old ON true
), written AS (
    INSERT INTO staunch_idempotency
        (id, format, owner, fingerprint, state, payload, lease_ends, expires)
    SELECT id, 1, asker, request, 'pending', '',
        statement_timestamp() + make_interval(secs => lease),
        statement_timestamp() + make_interval(secs => lease + kept_for)
    FROM step
    WHERE format IS NULL AND (SELECT set_config('lock_timeout', $6, true)) <> ''
    -- Every batch takes its rows in the same order, so no two can deadlock.
    ORDER BY id COLLATE "C"
    ON CONFLICT DO NOTHING
    RETURNING id, owner
)
SELECT (id, asker) IN (SELECT id, owner FROM written) AS written,
    format, owner, fingerprint, state, payload,
    date_part('epoch', statement_timestamp() - lease_ends) AS age
FROM step
ORDER BY number
