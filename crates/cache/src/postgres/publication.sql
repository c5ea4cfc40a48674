-- Input: the publication's name, filled in between the braces.
-- Reply: no row if there is none. 'via root' if it hides the partitions of a table, and 'in part' if
-- it leaves out a kind of change. Otherwise its OID and version, the OIDs of its tables, and those of
-- their entries in it, with spaces between.
SELECT CASE
    WHEN pubviaroot AND bool_or(relkind = 'p') THEN 'via root'
    WHEN NOT bool_and(pubinsert AND pubupdate AND pubdelete AND pubtruncate) THEN 'in part'
    ELSE concat_ws(
        ' ', publication.oid || '/' || min(publication.xmin::text), string_agg(class.oid::text, ' '),
        (SELECT string_agg(oid::text, ' ') FROM pg_publication_rel WHERE prpubid = publication.oid)
    )
END
FROM pg_publication AS publication
LEFT JOIN pg_publication_tables AS published USING (pubname)
LEFT JOIN pg_namespace AS schema ON nspname = schemaname
LEFT JOIN pg_class AS class ON (relnamespace, relname) = (schema.oid, tablename)
WHERE pubname = '{publication}'
GROUP BY publication.oid, pubviaroot
