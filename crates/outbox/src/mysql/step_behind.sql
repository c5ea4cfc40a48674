-- Takes the rows $1 out of the queue. The first rows of their order keys are locked, so a deletion
-- of one waits for this transaction, and sees this change.
UPDATE staunch_outbox FORCE INDEX (PRIMARY)
SET in_doubt = in_doubt OR state = 'held', state = 'behind', owner = NULL, due = NULL
WHERE id IN ($1)
