-- Up to $3 parked sagas named $1, with IDs after $2.
SELECT id, status, input, progress, reason, date_part('epoch', due) FROM staunch_sagas
WHERE status = 'parked' AND saga = $1 AND id > $2
ORDER BY id
LIMIT $3
