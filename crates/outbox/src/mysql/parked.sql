-- Up to $4 rows of outbox $1 in pile $2, with IDs after $3. It gives payloads only in format $5.
SELECT id, `key`, order_key, if(format = $5, payload, NULL), state = 'held', attempts, in_doubt, enqueued,
    trace, tried, cause
FROM staunch_outbox FORCE INDEX (by_due)
WHERE outbox = $1 AND due IS NULL AND state = $2 AND id > $3
ORDER BY id
LIMIT $4
