-- Deletes the rows with IDs $1 and keys $2, unless someone but their owners $3 holds them. With no
-- owner, anyone may. Gives those that have an order key.
WITH gone AS (
    DELETE FROM staunch_outbox AS message
    USING unnest($1::bigint[], $2::text[], $3::bytea[]) AS change (id, key, owner)
    WHERE message.id = change.id AND message.key = change.key
        AND coalesce(message.owner = change.owner, true)
    RETURNING message.id, order_key
)
SELECT id, order_key FROM gone WHERE order_key IS NOT NULL
