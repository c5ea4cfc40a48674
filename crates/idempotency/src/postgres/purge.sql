-- Deletes up to $1 expired rows, passing over those that someone is using again.
DELETE FROM staunch_idempotency
WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM staunch_idempotency
    WHERE expires <= statement_timestamp()
    LIMIT $1
    FOR UPDATE SKIP LOCKED
))
