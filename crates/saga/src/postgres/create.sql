-- Logs each saga whose ID is free, and says for each in order whether it did.
--
-- Arrays with an element for each: $1 names, $2 IDs, $3 owners, $4 progress, $5 leases in seconds and
-- $6 inputs. $7 is how long to wait for a locked row, or NULL.
-- The subqueries around the arrays hide their length, so that one plan serves every batch.
WITH step AS MATERIALIZED (
    SELECT * FROM unnest(
        (SELECT $1::text[]), (SELECT $2::text[]), (SELECT $3::bytea[]), (SELECT $4::text[]),
        (SELECT $5::float8[]), (SELECT $6::bytea[])
    ) WITH ORDINALITY AS step (saga, id, owner, progress, lease, input, number)
), written AS (
    INSERT INTO staunch_sagas AS old (saga, id, status, input, progress, owner, entries, due)
    SELECT saga, id, 'active', input, progress, owner, 0,
        statement_timestamp() + make_interval(secs => lease)
    FROM step
    WHERE (SELECT $7::text IS NULL OR set_config('lock_timeout', $7, true) <> '')
    ON CONFLICT (saga, id) DO UPDATE
    SET (status, input, progress, reason, owner, entries, due) =
        ('active', excluded.input, excluded.progress, NULL, excluded.owner, 0, excluded.due)
    WHERE old.status IN ('done', 'undone', 'abandoned') AND old.due <= statement_timestamp()
        AND old.owner <> excluded.owner
    RETURNING id, owner
)
SELECT (id, owner) IN (SELECT id, owner FROM written) FROM step ORDER BY number
