-- Up to ?2 due rows of outbox ?1. It gives payloads only in format ?3.
SELECT id, key, order_key, iif(format = ?3, payload, NULL), state = 'held',
    attempts, in_doubt, enqueued, due, trace
FROM staunch_outbox
WHERE outbox = ?1 AND state IN ('ready', 'held') AND due <= unixepoch('subsec')
ORDER BY due
LIMIT ?2
