-- Up to $2 finished sagas named $1 whose window has ended.
SELECT id FROM staunch_sagas
WHERE status IN ('done', 'undone', 'abandoned') AND saga = $1 AND due <= {now}
LIMIT $2
