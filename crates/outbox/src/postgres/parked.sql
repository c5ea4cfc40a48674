-- Up to $4 rows of outbox $1 in pile $2, with IDs after $3. It gives payloads only in format $5.
SELECT id, key, order_key, CASE WHEN format = $5 THEN payload END, false,
    attempts, in_doubt, date_part('epoch', enqueued),
    date_part('epoch', tried), cause, trace
FROM staunch_outbox
WHERE outbox = $1 AND state IN ('no_effect', 'in_doubt') AND state = $2 AND id > $3
ORDER BY id
LIMIT $4
