-- Takes the rows $1 out of the queue until the earlier ones of their order keys have gone.
--
-- The lock on an earlier row makes its deletion wait for this transaction, and so see this change.
-- If every earlier row is being deleted already, the row stays in the queue.
UPDATE staunch_outbox AS message
SET state = 'behind', owner = NULL, in_doubt = in_doubt OR state = 'held'
WHERE id = ANY ($1) AND (
    SELECT id FROM staunch_outbox
    WHERE outbox = message.outbox AND order_key = message.order_key AND id < message.id
    ORDER BY order_key, id
    LIMIT 1
    FOR KEY SHARE SKIP LOCKED
) IS NOT NULL
