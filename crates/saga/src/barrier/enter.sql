-- Counts $2 actions and $3 undos for the step whose action has key $1, and gives both totals.
-- The row stays locked until the transaction ends, so an action and its undo cannot overlap.
INSERT INTO staunch_saga_barrier AS seen (step, actions, undos) VALUES ($1, $2, $3)
ON CONFLICT (step) DO UPDATE
SET actions = seen.actions + excluded.actions, undos = seen.undos + excluded.undos
RETURNING actions, undos
