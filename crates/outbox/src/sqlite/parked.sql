-- Up to ?4 rows of outbox ?1 in pile ?2, with IDs after ?3. It gives payloads only in format ?5.
SELECT id, key, order_key, iif(format = ?5, payload, NULL), false,
    attempts, in_doubt, enqueued, tried, cause, trace
FROM staunch_outbox
WHERE outbox = ?1 AND state IN ('no_effect', 'in_doubt') AND state = ?2 AND id > ?3
ORDER BY id
LIMIT ?4
