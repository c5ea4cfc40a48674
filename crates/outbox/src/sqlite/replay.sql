-- Makes ready up to ?5 parked rows of outbox ?1 with IDs from ?2 to ?3, and those in doubt if ?4.
UPDATE staunch_outbox
SET state = 'ready', due = unixepoch('subsec'), attempts = 0, in_doubt = false
WHERE id IN (
    SELECT id FROM staunch_outbox
    WHERE outbox = ?1 AND id BETWEEN ?2 AND ?3
        AND (state = 'no_effect' OR (state = 'in_doubt' AND ?4))
    ORDER BY id
    LIMIT ?5
)
RETURNING id
