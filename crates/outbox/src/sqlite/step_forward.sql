-- In outbox ?1, makes the first row of order key ?2 ready.
UPDATE staunch_outbox
SET state = 'ready', due = max(due, unixepoch('subsec'))
WHERE state = 'behind'
    AND id = (SELECT min(id) FROM staunch_outbox WHERE outbox = ?1 AND order_key = ?2)
