-- In outbox $1, makes ready the rows that were behind the deleted IDs $2 of the order keys $3.
-- It must be a statement of its own, to see what the deletion waited for.
UPDATE staunch_outbox
SET state = 'ready', due = clock_timestamp()
WHERE state = 'behind' AND id = ANY (ARRAY(
    SELECT (
        SELECT id FROM staunch_outbox
        WHERE outbox = $1 AND order_key = gone.order_key AND id > gone.id
        ORDER BY order_key, id
        LIMIT 1
    )
    FROM unnest($2::bigint[], $3::text[]) AS gone (id, order_key)
))
