-- The record of saga $1, ID $2.
SELECT id, status, input, progress, reason FROM staunch_sagas WHERE saga = $1 AND id = $2
