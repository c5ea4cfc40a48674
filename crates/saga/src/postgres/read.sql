-- The record of saga $1, ID $2.
SELECT id, status, input, progress, reason,
    CASE WHEN status = 'parked' THEN date_part('epoch', due) END
FROM staunch_sagas WHERE saga = $1 AND id = $2
