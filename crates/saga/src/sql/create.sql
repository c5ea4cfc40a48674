-- Logs saga $1, ID $2, with input $3 and progress $4, leased to $5 until $6, with the stamp $7.
INSERT INTO staunch_sagas (saga, id, status, input, progress, owner, entries, due, stamp)
VALUES ($1, $2, 'active', $3, $4, $5, 0, $6, $7)
{unless_present}
