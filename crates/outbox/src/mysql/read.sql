-- The rows $1, with payloads only in format $2, and the first row of each one's order key.
-- It must be a statement of its own: the locking read may have found rows that are newer than its view.
SELECT id, `key`, order_key, if(format = $2, payload, NULL), state = 'held', attempts, in_doubt, enqueued,
    trace, coalesce((
        SELECT first.id FROM staunch_outbox AS first FORCE INDEX (by_order)
        WHERE first.outbox = message.outbox AND first.order_key = message.order_key
        ORDER BY first.outbox, first.order_key, first.id
        LIMIT 1
    ), id)
FROM staunch_outbox AS message
WHERE id IN ($1)
ORDER BY due, id
