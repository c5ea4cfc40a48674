-- Gives back row ?1 if ?2 still holds it, with state ?3, due in ?4 seconds, after ?5 attempts, in
-- doubt if ?6. If the cause ?7 is NULL, the row was not tried.
UPDATE staunch_outbox
SET state = ?3, owner = NULL, due = unixepoch('subsec') + ?4, attempts = ?5, in_doubt = ?6,
    cause = coalesce(?7, cause), tried = iif(?7 IS NULL, tried, unixepoch('subsec'))
WHERE id = ?1 AND owner = ?2
