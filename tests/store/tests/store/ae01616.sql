-- What the release ae01616 stored for a result of 41, a key in doubt and a saga, as pg_dump shows it.
CREATE TABLE public.staunch_idempotency (
    id text NOT NULL COLLATE pg_catalog."C",
    format smallint NOT NULL,
    owner bytea NOT NULL,
    fingerprint bytea NOT NULL,
    state text NOT NULL,
    payload bytea NOT NULL,
    lease_ends timestamp with time zone NOT NULL,
    expires timestamp with time zone NOT NULL
);
CREATE TABLE public.staunch_sagas (
    saga text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    status text NOT NULL,
    input bytea NOT NULL,
    progress text NOT NULL,
    reason text,
    owner bytea NOT NULL,
    entries bigint NOT NULL,
    due timestamp with time zone NOT NULL
);
INSERT INTO public.staunch_idempotency VALUES ('charge::1', 1, '\x72dde05500adf4dc6e92f1416a426217', '\x071d9fc97ec9cee729bb1c6d8cc406c18309918af17a624b7f7bcda0ce713d02', 'done', '\x0139', '2027-01-02 14:50:05.730788+00', '2076-12-20 14:50:05.730788+00');
INSERT INTO public.staunch_idempotency VALUES ('charge::2', 1, '\xf49702252503164d1d8c6d7dbd93e57d', '\x071d9fc97ec9cee729bb1c6d8cc406c18309918af17a624b7f7bcda0ce713d02', 'pending', '\x', '2027-01-02 14:50:05.733995+00', '2076-12-20 14:50:05.733995+00');
INSERT INTO public.staunch_sagas VALUES ('order', '17', 'done', '\x0113', '{"format":1,"version":1,"steps":["reserve"],"fingerprint":"1462fec9723663f1d3f16a3dfc46712f282b4a236f3fc51a0dbe8462a38807c9","run":"acec73a5d770e839f7bd2973b5bf5d67","outputs":["0113"],"undo":null}', NULL, '\x89a6b6264667f90fa77fd6cb39b9bf9b', 1, '2027-01-09 14:50:05.751895+00');
ALTER TABLE ONLY public.staunch_idempotency
    ADD CONSTRAINT staunch_idempotency_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.staunch_sagas
    ADD CONSTRAINT staunch_sagas_pkey PRIMARY KEY (saga, id);
CREATE INDEX staunch_idempotency_expires ON public.staunch_idempotency USING btree (expires);
CREATE INDEX staunch_idempotency_pending ON public.staunch_idempotency USING btree (id) WHERE (state = 'pending'::text);
CREATE INDEX staunch_sagas_due ON public.staunch_sagas USING btree (status, saga, due);
