-- Locks the order key $1 until the transaction ends, so that its IDs are in the order of their commits.
INSERT INTO staunch_outbox_keys (id, used) VALUES ($1, {now})
{unless_present}
