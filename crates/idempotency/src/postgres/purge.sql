-- Deletes up to $1 expired rows, passing over those that someone is using again, and recent releases.
-- It goes by ID, because the partitions of a table have ctids in common.
DELETE FROM staunch_idempotency
WHERE id = ANY (ARRAY(
    SELECT id FROM staunch_idempotency
    WHERE expires <= statement_timestamp() AND lease_ends <= statement_timestamp()
    LIMIT $1
    FOR UPDATE SKIP LOCKED
))
RETURNING 1
