-- One answer for each check, in the order of postgres.rs.
SELECT pg_is_in_recovery(),
    current_setting('fsync') = 'off',
    current_setting('synchronous_commit') = 'off',
    current_setting('full_page_writes') = 'off',
    current_setting('synchronous_standby_names') = ''
        AND EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'walsender' AND datname IS NULL),
    current_setting('autovacuum') = 'off',
    EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'client backend' AND xact_start < now() - interval '10 minutes'),
    EXISTS (SELECT FROM pg_class WHERE relname LIKE 'staunch\_%' AND relpersistence = 'u')
