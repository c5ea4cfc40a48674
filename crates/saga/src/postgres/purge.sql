-- Deletes up to $2 finished sagas named $1 whose window has ended.
-- It goes by ID, because the partitions of a table have ctids in common.
DELETE FROM staunch_sagas
WHERE saga = $1 AND id = ANY (ARRAY(
    SELECT id FROM staunch_sagas
    WHERE status IN ('done', 'undone', 'abandoned') AND saga = $1 AND due <= now()
    LIMIT $2
    FOR UPDATE SKIP LOCKED
))
RETURNING 1
