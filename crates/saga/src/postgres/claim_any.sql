-- Leases the longest abandoned saga named $1 to $2 for $3 seconds. Gives the record, if any.
UPDATE staunch_sagas
SET owner = $2, entries = 0, due = now() + make_interval(secs => $3)
WHERE saga = $1 AND id = (
    SELECT id FROM staunch_sagas
    WHERE status = 'active' AND saga = $1 AND due <= now()
    ORDER BY due
    LIMIT 1
    FOR UPDATE SKIP LOCKED
)
RETURNING id, status, input, progress, reason
