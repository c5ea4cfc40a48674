-- What became of transaction $1: 'committed', 'aborted' or 'in progress'. NULL unless the server is
-- still in run $2, because a crash can lose an ID and give it to another transaction.
SELECT CASE
    WHEN $2 = concat(extract(epoch FROM pg_postmaster_start_time()), '/',
                     extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()))
    THEN pg_xact_status($1::xid8)
END
