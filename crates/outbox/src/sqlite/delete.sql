-- Deletes the rows in the JSON list ?1, unless someone but ?2 holds them. If that is NULL, anyone may.
DELETE FROM staunch_outbox
WHERE id IN (SELECT value FROM json_each(?1)) AND coalesce(owner = ?2, true)
RETURNING order_key
