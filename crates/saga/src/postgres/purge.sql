-- Deletes up to $2 finished sagas named $1 whose window has ended.
DELETE FROM staunch_sagas
WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM staunch_sagas
    WHERE status IN ('done', 'undone') AND saga = $1 AND due <= now()
    LIMIT $2
    FOR UPDATE SKIP LOCKED
))
