-- Leases up to $4 due sagas named $1 to $2 for $3 seconds: those whose progress contains $5, and any
-- that have been due for $6 seconds.
UPDATE staunch_sagas
SET reason = NULL, owner = $2, entries = 0, due = now() + make_interval(secs => $3)
WHERE saga = $1 AND id = ANY (ARRAY(
    SELECT id FROM staunch_sagas
    WHERE status = 'active' AND saga = $1 AND due <= now()
        AND (strpos(progress, $5) > 0 OR due <= now() - make_interval(secs => $6))
    ORDER BY due
    LIMIT $4
    FOR UPDATE SKIP LOCKED
))
RETURNING id, status, input, progress, reason, NULL::float8
