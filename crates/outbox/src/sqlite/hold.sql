-- Leases the rows in the JSON list ?1 to ?2 for ?3 seconds. With ?4, only those that it holds.
UPDATE staunch_outbox
SET state = 'held', owner = ?2, due = unixepoch('subsec') + ?3
WHERE id IN (SELECT value FROM json_each(?1)) AND (owner = ?2 OR NOT ?4)
