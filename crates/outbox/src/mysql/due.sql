-- Locks up to $2 due rows of outbox $1.
SELECT id, due, length(payload) FROM staunch_outbox FORCE INDEX (by_due)
WHERE outbox = $1 AND due <= {now}
ORDER BY due
LIMIT $2
FOR UPDATE SKIP LOCKED
