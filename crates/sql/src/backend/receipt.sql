-- Run just before COMMIT. Fails with 25P02 in an aborted transaction, whose COMMIT would answer
-- ROLLBACK with no error. Gives the transaction's ID, if it has written, and the server's run.
-- Recovery from a backend's crash keeps the postmaster, but resets the statistics.
SELECT pg_current_xact_id_if_assigned()::text,
       concat(extract(epoch FROM pg_postmaster_start_time()), '/',
              extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()))
