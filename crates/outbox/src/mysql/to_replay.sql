-- Locks up to $5 parked rows of outbox $1 with IDs from $2 to $3, and those in doubt if $4.
SELECT id FROM staunch_outbox FORCE INDEX (by_due)
WHERE outbox = $1 AND due IS NULL AND id BETWEEN $2 AND $3
    AND (state = 'no_effect' OR (state = 'in_doubt' AND $4))
ORDER BY id
LIMIT $5
FOR UPDATE
