-- Stores each step's result, if its record is absent, or is pending and its own.
--
-- Arrays with an element for each step: $1 IDs, $2 owners, $3 fingerprints, $4 results and
-- $5 windows in seconds. $6 is how long to wait for another transaction's hold on a row.
-- Reply: for each step in order, `written`. Without it, the step must be sent alone.
--
-- It is an upsert, and not a join, so that it uses the index whatever the table's statistics say.
WITH step AS MATERIALIZED (
    SELECT * FROM unnest(
        (SELECT $1::text[]), (SELECT $2::bytea[]), (SELECT $3::bytea[]),
        (SELECT $4::bytea[]), (SELECT $5::float8[])
    ) WITH ORDINALITY AS new (id, asker, request, result, kept_for, number)
), written AS (
    INSERT INTO staunch_idempotency AS old
        (id, format, owner, fingerprint, state, payload, lease_ends, expires)
    SELECT DISTINCT ON (id COLLATE "C") id, 1, asker, request, 'done', result,
        statement_timestamp(), statement_timestamp() + make_interval(secs => kept_for)
    FROM step
    WHERE (SELECT set_config('lock_timeout', $6, true)) <> ''
    ORDER BY id COLLATE "C"
    ON CONFLICT (id) DO UPDATE
    SET (format, fingerprint, state, payload, lease_ends, expires) =
        (1, excluded.fingerprint, 'done', excluded.payload, excluded.lease_ends, excluded.expires)
    WHERE old.format <= 2 AND old.state = 'pending' AND old.owner = excluded.owner
    RETURNING id, owner
)
SELECT (id, asker) IN (SELECT id, owner FROM written) AS written, NULL::smallint AS format
FROM step
ORDER BY number
