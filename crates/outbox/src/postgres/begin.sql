-- A queue's statistics are always out of date, so every plan but a plain look-up is ruled out.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_hashjoin = off;
SET LOCAL enable_mergejoin = off;
SET LOCAL enable_material = off;
SET LOCAL enable_sort = off;
SET LOCAL jit = off;
SET LOCAL plan_cache_mode = force_generic_plan;
-- A worker that is paused or cut off must not keep its locks.
SET LOCAL idle_in_transaction_session_timeout = '5s';
SET LOCAL statement_timeout = '10s';
