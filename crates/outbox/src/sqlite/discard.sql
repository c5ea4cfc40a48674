-- Deletes row ?2 of outbox ?1 if it is parked.
DELETE FROM staunch_outbox WHERE outbox = ?1 AND id = ?2 AND state IN ('no_effect', 'in_doubt')
RETURNING order_key
