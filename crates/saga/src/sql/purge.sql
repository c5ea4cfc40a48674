-- Deletes those of the sagas $1, IDs $2 that expired.sql would still find.
DELETE FROM staunch_sagas
WHERE saga = $1 AND id IN ($2)
    AND CASE WHEN status IN ('done', 'undone', 'abandoned') THEN due <= {now} ELSE false END
